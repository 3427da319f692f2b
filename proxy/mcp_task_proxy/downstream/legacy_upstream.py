"""Serves legacy clients (those that open a session with `initialize`) when the upstream is legacy too.

The session is the upstream's own. The proxy runs and tracks tool calls itself, and relays every other message.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from msgspec import Raw
from msgspec.structs import replace

from mcp_task_proxy import limits
from mcp_task_proxy.core import events as on
from mcp_task_proxy.core import keys
from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.record import TOOL_CALL, Closing
from mcp_task_proxy.core.stream import Stream
from mcp_task_proxy.downstream import batch, relayed_get, sessions
from mcp_task_proxy.downstream.exchange import Exchange, Responder, RouteContext
from mcp_task_proxy.downstream.intake import unknown_session
from mcp_task_proxy.downstream.legacy import default_session, tenant_of
from mcp_task_proxy.downstream.relay import Relay
from mcp_task_proxy.downstream.resume import forgotten_event_id, resume
from mcp_task_proxy.downstream.sessions import Session
from mcp_task_proxy.errors import Refused, StoreUnavailable
from mcp_task_proxy.runtime import client_messages
from mcp_task_proxy.runtime.live import LiveCall
from mcp_task_proxy.spec import CLIENT_INFO_META_KEY, METHOD_NOT_FOUND
from mcp_task_proxy.translate import legacy_tasks
from mcp_task_proxy.translate.jobs import with_jobs
from mcp_task_proxy.translate.revisions import LATEST_LEGACY, LEGACY
from mcp_task_proxy.translate.visible_tools import announcing_changes
from mcp_task_proxy.upstream.driver import Outgoing
from mcp_task_proxy.upstream.legacy_session import LegacySession
from mcp_task_proxy.upstream.server import Era
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.headers import LAST_EVENT_ID, SESSION, VERSION, Headers
from mcp_task_proxy.wire.values import Json, Object, canonical, detached, encode, is_object, member, members, size, text

_DELETE_CHECK_SECONDS = 0.25
_ACCEPTED = 202


def with_session(exchange: Exchange) -> Exchange:
    """Add a legacy upstream's session id to the caller's headers, so that the proxy's polls of a task carry it too."""
    session_id, caller = exchange.protocol.get(SESSION), exchange.caller
    if not session_id or sessions.is_ours(session_id):
        return exchange
    return replace(exchange, caller=replace(caller, headers=caller.headers | {SESSION: session_id}))


class LegacyUpstream:
    def __init__(self, context: RouteContext) -> None:
        self._context = context
        self._offers_tasks = True
        """Whether the upstream's last `initialize` result declared tasks.

        The same is assumed for any session that the proxy has no record of. It starts as True, so that until the first
        `initialize`, each tool's definition decides whether to ask for a task.
        """
        self._deletes: dict[str, Headers] = {}
        """The headers of each session's DELETE that is put off until the session's calls have ended."""

    async def serves(self, exchange: Exchange) -> bool:
        if sessions.is_ours(exchange.protocol.get(SESSION, "")):
            return False
        if await self._context.upstream.may_be_legacy(exchange.caller.headers):
            return True
        # Even a modern upstream may have issued this session id. That happens if it supports legacy clients too, and
        # the proxy relayed an `initialize` to it after failing to learn that it was modern (`era_unknown`).
        session = await self._recorded(exchange)
        return bool(session and session.era_unknown)

    def initialize(self, exchange: Exchange, request: jsonrpc.Request, body: bytes, era_unknown: bool) -> Responder:
        return self._relay(exchange, [request], era_unknown=era_unknown).run("POST", body)

    async def post(self, exchange: Exchange, message: jsonrpc.Request | jsonrpc.Response, body: bytes) -> Responder:
        exchange = with_session(exchange)
        session = await self._session(exchange)
        if jsonrpc.wants_answer(message):
            return await self._request(exchange, session, message, body)
        if await self._cancel_own_call(exchange, message):
            return exchange.reply.whole(_ACCEPTED)
        if isinstance(message, jsonrpc.Response):
            return await self._reply(exchange, message, body)
        return self._relay(exchange).run("POST", body)

    async def post_batch(self, exchange: Exchange, values: list[Json], body: bytes) -> Responder:
        """Relay a batch as one request if possible, and otherwise serve its members one by one.

        The batch is split if the proxy must itself run or refuse one of its requests, or if one of its notifications or
        responses may concern a call that the proxy is running.
        """
        exchange = with_session(exchange)
        session, messages = await self._session(exchange), list(map(jsonrpc.read_message, values))
        requests = list(filter(jsonrpc.wants_answer, messages))
        has_calls = any(self._context.service.repository.of_session(exchange.caller.session))
        steps_in = any(
            self._runs_itself(exchange.caller, each) or _is_forbidden(exchange.caller, each) for each in requests
        )
        if not (steps_in or (has_calls and len(requests) < len(messages))):
            return self._relay(exchange, requests, session=session, is_batch=True).run("POST", body)

        async def take_in(message: jsonrpc.Request | jsonrpc.Response, value: Json) -> None:
            await (await self.post(batch.unheard(exchange), message, encode(value)))

        async def request(part: Exchange, message: jsonrpc.Request) -> Responder:
            return await self._request(part, session, message, encode(message.fields))

        return await batch.handle(exchange, None, values, take_in, request)

    async def get(self, exchange: Exchange) -> Responder:
        exchange = with_session(exchange)
        session = await self._session(exchange)
        if LAST_EVENT_ID not in exchange.protocol and (last := forgotten_event_id(exchange)):
            return await resume(exchange, last)
        return relayed_get.serve(exchange, _stream(exchange, session), partial(self._note_status, exchange))

    async def delete(self, exchange: Exchange) -> Responder:
        """Relay a session's DELETE, or put it off while the session has a running call.

        The server would end the call with the session, and the client may come back for it on a new session.
        """
        exchange = with_session(exchange)
        await self._session(exchange)
        name = exchange.caller.session
        if not self._has_running_call(name):
            return self._relay(exchange, ends_session=True).run("DELETE")
        if name not in self._deletes:
            self._context.upstream.in_background(self._delete_later(name))
        self._deletes[name] = exchange.caller.headers | _version(exchange)
        return exchange.reply.whole(200)

    async def _request(self, exchange: Exchange, session: Session, request: jsonrpc.Request, body: bytes) -> Responder:
        if _is_forbidden(exchange.caller, request):
            words = "tasks/list is not available to a named caller, since it may show the tasks of others"
            return exchange.answer(request.id, jsonrpc.error(METHOD_NOT_FOUND, words))
        client_messages.lend_credentials(self._context.service, self._context.upstream, exchange.caller, request)
        if not self._runs_itself(exchange.caller, request):
            return self._relay(exchange, [request], session=session).run("POST", body)
        stream = _stream(exchange, session)
        ticket = exchange.ticket(request, stream.revision, ())
        ticket.client = stream.client
        # A response that has already begun belongs to a batch, whose members share one stream. An event id can name
        # only one call, so such a request cannot be resumed.
        if not exchange.reply.takes_status:
            ticket.client = replace(ticket.client, resumes=False)
        outgoing = Outgoing(request, _version(exchange), _asks_for_task(request), may_make_task=session.offers_tasks)
        return await exchange.forward(self._context.legacy, outgoing, ticket)

    def _runs_itself(self, caller: Caller, request: jsonrpc.Request) -> bool:
        """Whether the proxy runs and tracks the request as a call of its own, instead of relaying it.

        That is so for every tool call that does not ask for a task. A client that asks for a task polls it by itself,
        so its request is relayed, unless the proxy must act on it: to run a job, refuse it, take a lock, give its
        result to later identical requests (an idempotency key, or `replay_seconds`) or audit it.
        """
        if request.method != TOOL_CALL:
            return False
        tool = text(request.params.get("name")) or ""
        upstream = self._context.upstream
        is_refused = upstream.retired or not caller.may_call(tool)
        policy, is_audited = upstream.route.policy(tool), self._context.service.repository.settings.audit_file
        is_watched = policy.takes_lock or policy.replay_seconds or keys.given_by(caller, request.meta) or is_audited
        is_job = tool in upstream.route.jobs or upstream.route.job_started_by(tool) is not None
        return not _asks_for_task(request) or is_job or is_refused or bool(is_watched)

    async def _cancel_own_call(self, exchange: Exchange, message: jsonrpc.Request | jsonrpc.Response) -> bool:
        """If the message cancels a call that the proxy is running for the client, cancel that call and return True.

        On False the message is relayed. Even if it was meant for such a call that could not be found, that does no
        harm: the proxy sent the call upstream under another request id, so the upstream ignores the message.
        """
        if not isinstance(message, jsonrpc.Request) or message.method != "notifications/cancelled":
            return False
        context, arrived_at = self._context, exchange.reply.began_at
        return await client_messages.cancel(
            context.service, context.upstream, exchange.caller, message.params, arrived_at
        )

    async def _reply(self, exchange: Exchange, response: jsonrpc.Response, body: bytes) -> Responder:
        """Relay a client's response to an upstream's request, such as an elicitation, into the session that asked.

        That is not the client's present session if the client has since reconnected and repeated the tool call.
        """
        key, name = canonical(response.id), exchange.caller.session
        calls = self._context.service.repository.of_session(name)
        asking = [live for live in calls if any(each.key == key for each in live.call.open_questions)]
        if not asking:
            return self._relay(exchange).run("POST", body)
        live = max(asking, key=lambda each: each.call.tickets[0].session == name)
        if not live.session_id and live.call.tickets[0].session != name:
            reason = "it asked in an earlier session, whose id this process does not have"
            live.apply(on.Closed(live.call.newest.id, Closing.UNANSWERABLE, reason))
            return exchange.reply.whole(_ACCEPTED)
        return self._relay(exchange, answered=(live, key)).run("POST", body)

    def _has_running_call(self, name: str) -> bool:
        calls = (live.call for live in self._context.service.repository.of_session(name))
        return any(not call.outcome and call.tickets[0].session == name for call in calls)

    async def _delete_later(self, name: str) -> None:
        while self._has_running_call(name):
            await asyncio.sleep(_DELETE_CHECK_SECONDS)
        headers = self._deletes.pop(name)
        await LegacySession(self._context.upstream, lambda: headers).delete()
        await self._context.sessions.delete(name)

    # The proxy's records of the upstream's sessions. Each is keyed by a hash of the id, since the id is a credential.

    async def _recorded(self, exchange: Exchange) -> Session | None:
        context, name = self._context, exchange.caller.session
        if not name:
            return None
        await context.service.feed.catch_up(exchange.reply.began_at)
        with suppress(StoreUnavailable):
            session = await context.sessions.get(name)
            return session if session and session.upstream == context.upstream.id else None
        return None

    async def _session(self, exchange: Exchange) -> Session:
        """Return the proxy's record of the request's session, or a default one if there is no record.

        A missing record is no error, since only the upstream knows which of its sessions exist.
        """
        context, caller, session = self._context, exchange.caller, await self._recorded(exchange)
        # The upstream never sees the proxy's own tokens, so it is up to the proxy to stop one token's holder from using
        # a session that was opened with another's.
        if session and session.tenant != tenant_of(caller.session, exchange):
            raise unknown_session()
        is_news = session is None or context.sessions.touch(caller.session, session, caller.identity)
        if is_news and context.service.repository.of_session(caller.session):
            context.upstream.in_background(client_messages.renew_credentials(context.service, caller))
        return session or replace(default_session(exchange), offers_tasks=self._offers_tasks)

    async def _record(
        self, exchange: Exchange, params: Object, result: Object, session_id: str, *, era_unknown: bool
    ) -> None:
        self._offers_tasks = legacy_tasks.offers_tasks(result.get("capabilities"))
        revision, client_info = text(result.get("protocolVersion")) or "", params.get("clientInfo")
        if session_id and revision in LEGACY and size(client_info) <= limits.HANDSHAKE_BYTES:
            name = sessions.name_of(session_id)
            session = Session(
                upstream=self._context.upstream.id,
                revision=revision,
                envelope=detached({CLIENT_INFO_META_KEY: client_info}),
                tenant=tenant_of(name, exchange),
                offers_tasks=self._offers_tasks,
                era_unknown=era_unknown,
            )
            with suppress(Refused):
                await self._context.sessions.create(name, session)

    # Relaying

    def _relay(
        self,
        exchange: Exchange,
        requests: Sequence[jsonrpc.Request] = (),
        *,
        session: Session | None = None,
        is_batch: bool = False,
        era_unknown: bool = False,
        ends_session: bool = False,
        answered: tuple[LiveCall, str] | None = None,
    ) -> Relay:
        context = self._context

        def on_status(status: int) -> None:
            self._note_status(exchange, status)
            if answered and status < 300:
                answered[0].apply(on.AnswersSent(frozenset({answered[1]}), accepted=True))
            if ends_session and status < 300 and exchange.caller.session:
                context.upstream.in_background(context.sessions.delete(exchange.caller.session))

        on_result = partial(self._on_result, exchange, era_unknown)
        protocol = exchange.protocol
        if answered and answered[0].session_id:
            protocol = protocol | {SESSION: answered[0].session_id}
        stream = _stream(exchange, session)
        return Relay(exchange, stream, protocol, requests, is_batch=is_batch, on_status=on_status, on_result=on_result)

    def _note_status(self, exchange: Exchange, status: int) -> None:
        """Use a relayed response's HTTP status to update whether the upstream is thought to be legacy.

        Once the upstream is known to be modern, a request with a session id proves nothing: its session is left over
        from before, so its status is ignored.
        """
        upstream = self._context.upstream
        if exchange.caller.session == "" or upstream.era is not Era.MODERN:
            upstream.note_legacy_status(status)

    async def _on_result(
        self, exchange: Exchange, era_unknown: bool, request: jsonrpc.Request, result: Json, headers: Headers
    ) -> Object | None:
        if request.method == "initialize":
            await self._record(
                exchange, request.params, members(result), headers.get(SESSION, ""), era_unknown=era_unknown
            )
            return announcing_changes(members(result)) if exchange.caller.name else None
        if request.method == "tools/list":
            self._context.legacy.saw_tools(exchange.caller, request.params, page := members(result))
            if (route := self._context.upstream.route).jobs:
                page = with_jobs(page, route)
                return legacy_tasks.without_required(page) or page
            return legacy_tasks.without_required(page)
        return None


def _stream(exchange: Exchange, session: Session | None) -> Stream:
    """Return the `Stream` that times this response, set up for the kind of client that opened the session.

    Without a session, the client is identified by the request's headers alone.
    """
    session = session or default_session(exchange)
    revision = LEGACY.get(exchange.protocol.get(VERSION, session.revision), LATEST_LEGACY)
    return exchange.stream(member(Raw(session.envelope), CLIENT_INFO_META_KEY), revision)


def _asks_for_task(request: jsonrpc.Request) -> bool:
    return is_object(request.params.get("task"))


def _is_forbidden(caller: Caller, request: jsonrpc.Request) -> bool:
    """Whether this is `tasks/list` from a caller named under `callers`, which the proxy refuses.

    The upstream cannot tell such callers apart. It would list everyone's tasks, and a task's id is enough to read or
    cancel it.
    """
    return bool(caller.name) and request.method == "tasks/list"


def _version(exchange: Exchange) -> Headers:
    return {VERSION: exchange.protocol[VERSION]} if VERSION in exchange.protocol else {}
