"""Clients that behave as the SDKs do: they resume, continue and follow redirects where their kind can."""

from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from uuid import UUID

from msgspec import json

from tests.simulation.exchange import RUN_NAME, Exchange
from tests.simulation.kinds import AtDeadline
from tests.simulation.upstream import MARK, Plan
from tests.support.calls import OWN_META
from tests.support.protocol import CLIENT_CAPABILITIES, CLIENT_INFO, PROTOCOL_VERSION

_RETRY_SECONDS = 1
_MOST_FAILED_RESUMES = 2


class Client:
    def __init__(self, world, user, kind):
        self.world, self.user, self.kind = world, user, kind
        self.info = {"name": kind.name, "version": "0.1.0"}
        self.capabilities = {"elicitation": {}} if kind.takes_questions else {}
        self.session = None
        self.query = ""
        self.last_id = 0
        self._opening = None

    def __repr__(self):
        return f"{self.user} with {self.kind.name} {self.kind.user_agent} {self.kind.revision}"

    async def connect(self):
        if not (self.session or self.kind.is_modern):
            if not self._opening or self._opening.done():
                self._opening = self.world.spawn(self._initialize())
            await self._opening

    def send(self, replica, message=None, headers=None, **options):
        """POST a message, or else GET. None if no replica is listening."""
        world = self.world
        if not (process := world.route(replica)):
            return None
        own = {
            "host": "127.0.0.1",
            "accept": "application/json, text/event-stream",
            "content-type": message and "application/json",
            "user-agent": self.kind.user_agent,
            "mcp-protocol-version": self.kind.revision,
            "mcp-session-id": self.session,
            "x-request-start": world.stamps_requests and f"t={world.clock.now:.6f}",
        }
        message = message and {"jsonrpc": "2.0"} | message
        exchange = Exchange(world, process, self.user, own | self.user.headers | (headers or {}), message, **options)
        world.exchanges.append(exchange)
        process.serve(exchange)
        return exchange

    async def insist(self, replica, message, headers=None, record=None):
        """Send a message until a replica takes it, or says that the session is gone."""
        while True:
            ending = _Ending(self.world)
            if exchange := self.send(replica, message, headers, listener=ending):
                if record is not None:
                    record.append(exchange)
                await ending.future
                if exchange.complete and exchange.status in (200, 202, 404):
                    return exchange
            await self.world.sleep(_RETRY_SECONDS)

    async def _initialize(self):
        params = {"protocolVersion": self.kind.revision, "capabilities": self.capabilities, "clientInfo": self.info}
        while not self.session:
            exchange = await self.insist(None, {"id": 0, "method": "initialize", "params": params})
            self.session = exchange.headers.get("mcp-session-id")
            if self.session:
                self.world.sessions[self.session] = exchange
            await self.world.sleep(0 if self.session else _RETRY_SECONDS)


class _Ending:
    def __init__(self, world):
        self.future = world.clock.outside.create_future()

    def hear(self, *event):
        pass

    def ended(self, exchange):
        if not self.future.done():
            self.future.set_result(None)


@dataclass
class Answer:
    at: float
    message: dict
    stream: Exchange

    @cached_property
    def facts(self):
        return self.message.get("result", {}).get("_meta", {}).get(OWN_META, {})

    @cached_property
    def kind(self):
        """The proxy's own `outcome`, or else "result", "input_required", "send_again" or "error"."""
        if "error" in self.message:
            return "send_again" if self.message["error"]["code"] == 32600 else "error"
        asks = self.message["result"].get("resultType") == "input_required"
        return self.facts.get("outcome", "input_required" if asks else "result")

    @property
    def is_final(self):
        return self.kind not in ("still_running", "out_of_contact", "not_started", "send_again", "input_required")

    @property
    def blames_the_board(self):
        return self.kind == "not_started" and "what it acts on" in str(self.message)

    @property
    def invites_a_repeat(self):
        return not self.is_final and self.facts.get("repeat") != "runs_again"

    @cached_property
    def run_names(self):
        return {each.decode() for each in RUN_NAME.findall(json.encode(self.message))}


@dataclass(eq=False)
class Intent:
    """One wish to have an operation run. Its requests are repeats of each other, so only one of them should run."""

    plan: Plan = field(default_factory=Plan)
    image: str = ""
    """An argument that tells it from other operations on the same board."""
    requests: list = field(default_factory=list)
    is_pursued: bool = False
    """Whether an agent is still trying."""

    @property
    def executions(self):
        return [each for request in self.requests for each in request.executions]


class Request:
    """One `tools/call` as its caller sees it, over all its streams, rounds and redirects."""

    def __init__(self, client, tool, board, replica=None, intent=None, arguments=None):
        """With no `replica`, the load balancer picks one each time."""
        self.client, self.tool, self.board, self.replica = client, tool, board, replica
        self.world, self.session = client.world, client.session
        self.intent = intent or Intent()
        self.number = len(self.world.requests)
        self.sent_at = self.world.clock.now
        self.ended_at = self.cancelled_at = self.timed_out_at = inf
        self.ending = self.world.clock.outside.create_future()
        self.streams, self.event_ids, self.answers, self.executions = [], [], [], []
        self.cancels, self.replies = [], []
        """The exchanges that carried them."""
        self.times_sent, self.was_unanswered = 0, False
        """As the upstream saw it."""
        self.thinks_for = 0.5
        self.refuses_questions = self.loses_next_answer = False
        self.arguments = (
            {"board": board} | ({"image": self.intent.image} if self.intent.image else {}) | (arguments or {})
        )
        self._rounds = self._hops = self._failed_resumes = 0
        self._retry_seconds = _RETRY_SECONDS
        self._is_reading = True
        self._comeback = self._deadline = None
        for requests in (self.world.requests, self.intent.requests, self.world.boards[board]):
            requests.append(self)
        self._post()

    def __repr__(self):
        return f"request {self.number}"

    @property
    def is_waiting(self):
        return self.ended_at == inf

    @property
    def posts(self):
        return [each for each in self.streams if each.message]

    @property
    def outcome(self):
        return self.answers[0].kind if self.answers else None

    @property
    def written_answers(self):
        return [Answer(*each, stream) for stream in self.streams for each in stream.answers]

    def cut(self, away, noticed_after=0):
        """The connection breaks. The client resumes after `away` seconds, if it can."""
        self._leave(noticed_after)
        if self._can_resume and away < inf:
            self._comeback = self.world.clock.later(away, self.resume)
        else:
            self._give_up()

    def resume(self, event_id=None):
        self._leave()
        self._open(None, {"last-event-id": event_id or self.event_ids[-1]})

    def cancel(self, *, timed_out=False, hangs_up=True):
        if timed_out:
            self.timed_out_at = self.world.clock.now
        else:
            self.cancelled_at = self.world.clock.now
        self._say_cancelled("Request timed out" if timed_out else "The user pressed stop")
        self._give_up() if hangs_up or self.client.kind.is_modern else self._end()

    def hear(self, stream, message, event_id, size):
        if stream.is_stream and size > self.client.kind.largest_event:
            self._give_up()
        elif message and "method" not in message and stream.status == 200:
            self._hear_answer(Answer(self.world.clock.now, message, stream))
        else:
            self._failed_resumes = 0
            if event_id:
                self.event_ids.append(event_id)
            if message and message.get("method") == "elicitation/create":
                self.world.spawn(self._reply(message))

    def ended(self, stream):
        if stream.status == 404:
            self._forget_session()
        if stream.retry_seconds is not None:
            self._retry_seconds = stream.retry_seconds
        if stream.status == 307 and stream.complete and self._hops < self.client.kind.redirects:
            self._hops += 1
            self._open(stream.message, self._headers, stream.headers["location"].partition("?")[2])
        else:
            self._reconnect(failed=not stream.message and not (stream.complete and stream.status == 200))

    @property
    def _can_resume(self):
        return self.client.kind.resumes and self.event_ids

    def _post(self, continuation=None):
        client, kind = self.client, self.client.kind
        self.id = client.last_id = client.last_id + 1  # so different clients use the same ids
        self.event_ids, self._hops, self._headers = [], 0, {}
        meta = {MARK: self.number, "progressToken": self.id}
        if kind.is_modern:
            meta |= {
                PROTOCOL_VERSION: kind.revision,
                CLIENT_CAPABILITIES: client.capabilities,
                CLIENT_INFO: client.info,
            }
            self._headers = {"mcp-method": "tools/call", "mcp-name": self.tool}
        key = str(UUID(int=self.intent.requests[0].number))
        if self.world.keys == "header":
            self._headers["idempotency-key"] = key
        elif self.world.keys:
            meta["mcp-task-proxy/key"] = key
        if kind.deadline < inf:
            self._deadline = self.world.clock.later(kind.deadline, self._time_out)
        params = {"name": self.tool, "arguments": self.arguments, "_meta": meta} | (continuation or {})
        self._open({"id": self.id, "method": "tools/call", "params": params}, self._headers)

    def _open(self, message, headers, query=""):
        headers = headers | {"mcp-session-id": self.session}
        if stream := self.client.send(self.replica, message, headers, query=query or self.client.query, listener=self):
            stream.request_id, stream.transfer_seconds = self.id, self.intent.plan.transfer_seconds
            self.streams.append(stream)
        else:
            self._reconnect(failed=True)

    def _reconnect(self, *, failed):
        self._failed_resumes += failed
        if self._is_reading and self._can_resume and self._failed_resumes < _MOST_FAILED_RESUMES:
            self._comeback = self.world.clock.later(self._retry_seconds, self.resume)
        else:
            self._give_up()

    def _hear_answer(self, answer):
        if self.loses_next_answer and self._can_resume:
            self.loses_next_answer, answer.stream.missed_its_answer = False, True
            self.cut(_RETRY_SECONDS)
        elif not self.is_waiting:
            self._give_up()
        elif answer.kind == "input_required" and self._rounds < self.client.kind.rounds:
            self._continue(answer.message["result"])
        else:
            self.answers.append(answer)
            self._give_up()

    def _continue(self, result):
        self._leave()
        self._stop_deadline()
        self._rounds += 1
        self.event_ids = []
        responses = {key: self._consent(each) for key, each in result.get("inputRequests", {}).items()}
        continuation = {"requestState": result.get("requestState"), "inputResponses": responses}
        self._comeback = self.world.clock.later(self.thinks_for if responses else 0.01, self._post, continuation)

    async def _reply(self, question):
        await self.world.sleep(self.thinks_for)
        refusal = {"error": {"code": -32603, "message": "nobody is there"}}
        reply = {"id": question["id"]} | (refusal if self.refuses_questions else {"result": self._consent(question)})
        exchange = await self.client.insist(self.replica, reply, {"mcp-session-id": self.session}, self.replies)
        if exchange.status == 404:  # that ends its session, and the request with it
            self._forget_session()
            self._give_up()

    def _forget_session(self):
        if self.client.session == self.session:
            self.client.session = None

    def _consent(self, question):
        return {"action": "accept", "content": {"to": question["params"]["message"], "from": self.client.user.name}}

    def _time_out(self):
        self.timed_out_at = self.world.clock.now
        manner = self.client.kind.at_deadline
        if manner is AtDeadline.SAYS_TIMED_OUT:
            self._say_cancelled("Request timed out")
        elif manner is AtDeadline.SAYS_CANCELLED:
            self._say_cancelled("MCP request cancelled by caller")
        self._end() if manner is AtDeadline.KEEPS_READING else self._give_up()

    def _say_cancelled(self, reason):
        if self.session:
            message = {"method": "notifications/cancelled", "params": {"requestId": self.id, "reason": reason}}
            self.world.spawn(self.client.insist(self.replica, message, {"mcp-session-id": self.session}, self.cancels))

    def _leave(self, noticed_after=0):
        if self._comeback:
            self._comeback.cancel()
        if self.streams:
            self.streams[-1].leave(noticed_after)

    def _give_up(self):
        self._is_reading = False
        self._leave()
        self._end()

    def _end(self):
        self._stop_deadline()
        if self.is_waiting:
            self.ended_at = self.world.clock.now
            if not self.ending.done():
                self.ending.set_result(None)

    def _stop_deadline(self):
        if self._deadline:
            self._deadline.cancel()
