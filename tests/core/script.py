"""A call and a response to drive by hand, on a clock that the test moves."""

from dataclasses import dataclass

from msgspec import Raw, json

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.call import apply
from mcp_task_proxy.core.clients import Client, identify
from mcp_task_proxy.core.deadlines import Deadlines
from mcp_task_proxy.core.record import Call, Closing, Outcome, Ticket
from mcp_task_proxy.core.response import Do, Response, Sleep, next_steps
from mcp_task_proxy.settings import Settings
from mcp_task_proxy.translate.revisions import REVISIONS
from mcp_task_proxy.wire.headers import Accepts
from mcp_task_proxy.wire.tasks import Task

OLD, RESUMING, MODERN = "2025-06-18", "2025-11-25", "2026-07-28"
START = 1000.0
FORM = Raw(b'{"method":"elicitation/create","params":{"message":"Sure?"}}')
YES = Raw(b'{"action":"accept"}')


def known_as(name, agent, revision):
    return {"revision": revision, "client": identify(name, agent, REVISIONS[revision], {})}


def ticket(ticket_id, asked_at=START, revision=RESUMING, client=None, session="one", **fields):
    session = "" if revision == MODERN else session
    fields = {"tags": ("tag",), "abilities": ("form elicitation",)} | fields
    return Ticket(ticket_id, "1", revision, asked_at, client=client or Client(), session=session, **fields)


def task(status="working", asks=()):
    return Task("task", status, input_requests=dict.fromkeys(asks, FORM))


class Script:
    """One replica's copy of a call, whose first request is attached."""

    def __init__(self, replica="a", call_fields=None, **first):
        self.replica, self.now = replica, START
        self.call = Call("call", "lab", "url", "tools/call", "flash", START, poller=replica, **(call_fields or {}))
        self.attach("first", **first)

    def after(self, seconds):
        self.now += seconds
        return self

    def then(self, *events):
        """Returns the effects of the last."""
        return [apply(self.call, event, self.now) for event in events][-1]

    def attach(self, ticket_id, **fields):
        return self.then(on.Attached(ticket(ticket_id, self.now, **fields), 1, self.replica))

    def with_task(self):
        self.then(on.Sent(), on.TaskCreated(task()), on.Held())
        return self

    def cut(self, ticket_id="first", survived=0):
        return self.then(on.Detached(ticket_id, self.call.ticket(ticket_id).stream, cut=True, survived=survived))

    def rotate(self, ticket_id="first"):
        return self.then(on.Detached(ticket_id, self.call.ticket(ticket_id).stream, cut=False, retry_seconds=3))

    def resume(self, ticket_id="first", *, after_cut=False):
        own = self.call.ticket(ticket_id)
        return self.then(on.Attached(own, own.stream + 1, self.replica, after_cut))

    def cancel(self, ticket_id="first"):
        return self.then(on.Closed(ticket_id, Closing.WITHDRAWN, alive=frozenset("ab")))

    def copy_at(self, replica):
        """As another replica has it from the store."""
        other = Script(replica)
        other.call, other.now = json.decode(json.encode(self.call), type=Call), self.now
        return other


@dataclass
class Http:
    began_at: float
    written_at: float
    accepts: Accepts = Accepts(json=True, events=True)  # noqa: RUF009
    started: bool = False
    streaming: bool = False

    @property
    def takes_status(self):
        return not self.started


_LAST_STEPS = (Do.ROTATE, Do.REDIRECT, Do.DELIVER, Do.DISMISS, Do.QUIT)
COMPLETED = on.Ended(Outcome.COMPLETED)


def transcript(script, happenings=None, *, ticket_id="first", size=100, has_other_requests=False, **settings):
    """A response's steps, a line for each moment. `happenings` are the call's events, by the response's age."""
    settings = Settings(upstream_url="http://lab/mcp", **settings)
    http, own = Http(script.now, script.now), script.call.ticket(ticket_id)
    known = (http, Deadlines(settings), own.client, REVISIONS[own.revision], settings, script.replica)
    response = Response(*known, own.stream, resumed=own.stream > 1 and settings.hold != "redirect")
    coming, lines = sorted((happenings or {}).items()), {}

    def note(words):
        lines.setdefault(f"{script.now - http.began_at:.4g} s", []).append(words.lower().replace("_", " "))

    for _ in range(1000):
        steps = next_steps(script.call, own, response, script.now)
        if isinstance(steps, Sleep):
            until = min(steps.until, response.keepalive_at)
            if script.now >= response.keepalive_at:
                http.written_at = script.now
                note("keep alive")
            elif coming and http.began_at + coming[0][0] <= until:
                age, event = coming.pop(0)
                script.now = http.began_at + age
                script.then(event)
            else:
                script.now = until
            continue
        for step in steps:
            match step:
                case Do.FETCH:
                    response.fetching(script.now)
                    response.fetched(size)
                    continue
                case Do.HOLD_BACK:
                    response.held_back(has_other_requests=has_other_requests)
                    continue
                case Do.SHOW_PROGRESS:
                    response.shown = (script.call.status, script.call.message)
                    continue
                case Do.HOLD:
                    script.then(on.Held())
                case Do.BEGIN_EVENTS | Do.BEGIN_JSON:
                    http.started, http.streaming, http.written_at = True, step is Do.BEGIN_EVENTS, script.now
                    response.primed_at = script.now
                case Do.PROBE:
                    http.written_at = response.probed_at = script.now
                case on.Closed():
                    script.then(step)
                case _ if not isinstance(step, Do):
                    response.asked = step.number
            note(step.name if isinstance(step, Do) else getattr(step, "closing", None) or f"ask {step.key}")
            if step in _LAST_STEPS:
                return [f"{age}: {', '.join(steps)}" for age, steps in lines.items()]
    raise AssertionError(f"The response does not end: {lines}")
