"""One request to an MCP route, and the steps that legacy and modern requests share."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from secrets import token_hex
from typing import TypeAlias

from msgspec import Raw, Struct
from msgspec.structs import replace

from mcp_task_proxy.core import answers, clients
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.clients import Client
from mcp_task_proxy.core.operation import Operation
from mcp_task_proxy.core.record import TOOL_CALL, Ticket
from mcp_task_proxy.core.stream import Stream
from mcp_task_proxy.downstream.authenticator import HOP_PARAMETER
from mcp_task_proxy.downstream.call_response import CallResponse
from mcp_task_proxy.downstream.event_ids import EventId
from mcp_task_proxy.downstream.feeds import Feeds
from mcp_task_proxy.downstream.reply import Reply
from mcp_task_proxy.downstream.sessions import Sessions
from mcp_task_proxy.errors import Forbidden, Malformed, Refused, Undecided
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.runtime.service import Attachment, CallService
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.spec import CLIENT_INFO_META_KEY
from mcp_task_proxy.translate.revisions import REVISIONS, Revision
from mcp_task_proxy.upstream.driver import Driver, Outgoing
from mcp_task_proxy.upstream.failures import ClientCredentialRefused
from mcp_task_proxy.upstream.legacy import LegacyDriver
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.headers import VERSION, Headers
from mcp_task_proxy.wire.values import Json, Object, detached, is_null, member, text

Responder: TypeAlias = Awaitable[object]
"""An awaitable that writes a response.

Handlers return it without awaiting it. Their local variables, including the request's body, are then freed while a long
response is still open.
"""

_LONGEST_NAME = 256


def client_table(settings: Settings) -> Callable[[str, str, str], Client]:
    """Return a cached function that finds a client's known behaviour by its name, `User-Agent` and revision."""
    return lru_cache(256)(
        lambda name, agent, revision: clients.identify(name, agent, REVISIONS[revision], settings.clients)
    )


@dataclass(frozen=True, slots=True)
class RouteContext:
    """The parts that the handlers of one MCP route share."""

    upstream: Upstream
    modern: Driver
    legacy: LegacyDriver
    jobs: Mapping[str, Driver]
    """The drivers that run jobs (start, status and result tools shown as one tool).

    Each sends its requests through `modern` or `legacy`, and is keyed by that driver's name.
    """
    service: CallService
    sessions: Sessions
    clients: Callable[[str, str, str], Client]
    open_replies: dict[Reply, None]
    """The open responses of all routes. A reload or a shutdown wakes them, so that they recompute their deadlines."""
    feeds: Feeds = field(default_factory=Feeds)


class Exchange(Struct):
    context: RouteContext
    reply: Reply
    caller: Caller
    protocol: Headers
    """The request's MCP, `Accept` and `Content-Type` headers. Its other headers are in `caller.headers`."""

    @property
    def stated_revision(self) -> Revision | None:
        return REVISIONS.get(self.protocol.get(VERSION, ""))

    def client(self, client_info: Json, revision: Revision) -> Client:
        name, agent = text(member(client_info, "name")) or "", self.caller.headers.get("user-agent", "")
        return self.context.clients(name[:_LONGEST_NAME], agent[:_LONGEST_NAME], revision.name)

    def stream(self, client_info: Json, revision: Revision) -> Stream:
        """Return the `Stream` that times this request's response, set up for the kind of client that sent it."""
        return Stream(self.reply, self.context.service.deadlines, self.client(client_info, revision), revision)

    def answer(self, request_id: Raw | None, body: Object, status: int = 200) -> Responder:
        message = jsonrpc.response(request_id, body)
        if request_id is None and (revision := self.stated_revision) and revision.omits_unknown_id:
            del message["id"]
        return self.reply.finish(message, status=status)

    def complain(self, error: Malformed, status: int = 200) -> Responder:
        return self.answer(error.request_id, jsonrpc.error(error.code, f"Bad request: {error}."), status)

    def refuse(self, request: jsonrpc.Request, revision: Revision, why: Refused | ClientCredentialRefused) -> Responder:
        if isinstance(why, ClientCredentialRefused) and self.reply.takes_status:
            return self.reply.pass_on(why.answer)
        # The hop parameter shows that the proxy itself redirected this request, after its call had started. So the
        # client must not be told "not started".
        if HOP_PARAMETER in self.protocol:
            return self._cannot_continue(request, revision, why)
        return self.answer(request.id, answers.not_started(request.method, revision, why))

    def ticket(self, request: jsonrpc.Request, revision: Revision, abilities: tuple[str, ...]) -> Ticket:
        token = request.meta.get("progressToken")
        return Ticket(
            id=token_hex(12),
            request_id=bytes(detached(request.id)).decode(),
            revision=revision.name,
            asked_at=self.reply.began_at,
            client=self.client(request.meta.get(CLIENT_INFO_META_KEY), revision),
            progress_token="" if is_null(token) else bytes(detached(token)).decode(),
            abilities=abilities,
        )

    async def forward(self, driver: Driver, outgoing: Outgoing, ticket: Ticket) -> Responder:
        """Send the request upstream as a new call or, if it repeats or continues an earlier call, wait on that one."""
        service, reply, revision = self.context.service, self.reply, REVISIONS[ticket.revision]
        route = self.context.upstream.route
        if route.jobs and outgoing.request.method == TOOL_CALL:
            tool = text(outgoing.request.params.get("name")) or ""
            # A job is a server's start, status and result tools, shown as one tool. It has no MCP task that a client
            # could poll, so even a client that supports tasks is made to wait for the result.
            if tool in route.jobs:
                driver, outgoing = self.context.jobs[driver.name], replace(outgoing, takes_tasks=False)
            elif job := route.job_started_by(tool):
                forbidden = Forbidden(f"this tool only starts a job; call {job} instead, which waits for its result")
                service.report_refusal(driver, outgoing, self.caller, str(forbidden), Operation())
                return self.refuse(outgoing.request, revision, forbidden)
        if (hop := self.protocol.get(HOP_PARAMETER)) is not None:

            def follow(live: LiveCall, first: Ticket) -> Attachment:
                return service.reattach(live, first, self.caller, reply.waker, first.stream + 1)

            lookup = service.authorize_hop(driver, outgoing, hop, self.caller, reply.began_at)
            return await self.carry_on(outgoing.request, revision, lookup, follow, "redirect")
        try:
            return self.respond(await service.submit(driver, outgoing, self.caller, ticket, reply))
        except (Refused, ClientCredentialRefused) as why:
            return self.refuse(outgoing.request, revision, why)

    async def carry_on(
        self,
        request: jsonrpc.Request,
        revision: Revision,
        lookup: Awaitable[tuple[LiveCall, Ticket] | None],
        attach: Callable[[LiveCall, Ticket], Attachment],
        proof: str,
    ) -> Responder:
        """Serve a request that only continues an existing call, and so must never be sent upstream.

        `lookup` finds the call, and `attach` attaches the request to it. `proof` is the word that error messages use
        for how the request identified the call: "redirect" or "requestState".
        """
        try:
            found = await lookup
        except ClientCredentialRefused as challenge:
            return self.refuse(request, revision, challenge)
        except Undecided as trouble:
            return self._cannot_continue(request, revision, trouble)
        name = text(request.params.get("name")) or ""
        if not found or (found[0].call.method, found[0].call.name) != (request.method, name):
            reason = f"the {proof} is not this caller's, or has expired"
            return self.answer(request.id, answers.unknown(request.method, revision, reason))
        return self.respond(attach(*found))

    def _cannot_continue(self, request: jsonrpc.Request, revision: Revision, trouble: Exception) -> Responder:
        """Answer with an error when the proxy cannot confirm that a request may continue its call.

        The error warns that repeating the request may run the tool again, since a repeat might not find the call
        either.
        """
        words, repeat = f"The call could not be continued: {trouble}", answers.Repeat.RUNS_AGAIN
        return self.answer(request.id, answers.problem(request.method, revision, "out_of_contact", words, repeat))

    def respond(self, attachment: Attachment, resumed: EventId | None = None) -> Responder:
        return CallResponse(self.context.service, self.reply, self.caller, attachment, resumed).run()
