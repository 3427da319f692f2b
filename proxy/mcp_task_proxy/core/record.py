"""A call's record. Its JSON form is the store's format: add fields with defaults, and rename none.

A field that can change also needs a rule in `merge`, unless it belongs to the upstream's side.
"""

from collections.abc import Container
from enum import StrEnum, auto

from msgspec import Raw, Struct, field

from mcp_task_proxy.core.clients import Client

TOOL_CALL = "tools/call"
MODERN_DRIVER = "modern"

INTERRUPTED = "the proxy stopped before the upstream had answered"
HUNG_UP = "the proxy hung up on the upstream"
FORGOTTEN = "the upstream has forgotten the task, without confirming that it stopped"

_TICKETS_KEPT = 16
_BETWEEN_STREAMS_SECONDS = 10


class Phase(StrEnum):
    SENDING = auto()
    """The request is on its way or with the upstream, and there is no task yet."""
    ASKING = auto()
    """The upstream wants input before it starts."""
    POLLING = auto()
    PARKED = auto()
    """Polling waits for the client to return with credentials."""
    UNREACHABLE = auto()
    """Polls failed for `upstream_outage_seconds`. A repeated call starts them again."""
    FINISHED = auto()


class Outcome(StrEnum):
    COMPLETED = auto()
    ERROR = auto()
    """The upstream's own immediate JSON-RPC error."""
    FAILED = auto()
    CANCELLED = auto()
    VANISHED = auto()
    UNKNOWN = auto()
    NOT_STARTED = auto()


WITH_PAYLOAD = (Outcome.COMPLETED, Outcome.ERROR, Outcome.FAILED)


class Closing(StrEnum):
    """How a ticket was answered: with the outcome, or with a reason to stop waiting."""

    DELIVERED = auto()
    HANDED_OFF = auto()
    TIMED_OUT = auto()
    WITHDRAWN = auto()
    """The client cancelled."""
    LEFT = auto()
    """The client cancelled, but another still waits for the call."""
    UNANSWERABLE = auto()
    """The upstream asked for input that this client cannot give."""
    ASKED = auto()
    """A modern client was sent the questions, and comes back with a new request."""
    ROUND = auto()
    """The same, with no questions."""
    RESEND = auto()
    """The client was sent the error on which it repeats the call by itself."""
    OUT_OF_CONTACT = auto()


class Ticket(Struct, omit_defaults=True, gc=False):
    id: str
    """Secret: it is what makes an event id or a `requestState` unguessable."""
    request_id: str
    """As JSON text, like `progress_token`."""
    revision: str
    asked_at: float
    order: int = 0
    """Its place among the call's tickets. Replicas' clocks may disagree."""
    client: Client = Client()
    session: str = ""
    """A digest, like `identity` and `subject`."""
    identity: str = ""
    subject: str = ""
    tags: tuple[str, ...] = ()
    """What a repeat of this request would look the call up by."""
    progress_token: str = ""
    abilities: tuple[str, ...] = ()
    joined: bool = False
    round: int = 0
    """How many `input_required` results led to this request."""

    stream: int = 0
    """How many streams it has had. The fields down to `challenged` are about the latest."""
    replica: str = ""
    """Where it is open, or was when that replica died."""
    opened_at: float = 0
    left_at: float = 0
    survived: float | None = None
    """Its age at the last write that is known to have got through."""
    progress: float = -1
    sent_away: bool = False
    """The proxy ended it, so the client should be back soon."""
    challenged: bool = False
    """Since it ended, a resume was told to renew its token."""

    closing: Closing | None = None
    reason: str = ""

    def is_open_at(self, replicas: Container[str]) -> bool:
        return self.replica in replicas and not self.closing

    def is_waiting(self, replicas: Container[str], now: float) -> bool:
        """On a stream, or between two."""
        returning = self.sent_away and not self.replica and now < self.left_at + _BETWEEN_STREAMS_SECONDS
        return not self.closing and (self.replica in replicas or returning)


class Question(Struct, omit_defaults=True):
    number: int
    """Rises through a call, so that an event id can say which ones a client has been sent."""
    key: str
    request: Raw
    ref: str = ""
    """What an answer names it by. Replicas agree on it, so no answer is taken for consent to something else."""
    pushed: bool = False
    """A legacy upstream's own request, which passes as it is, like its reply."""
    answered: bool = False
    settled: bool = False
    """The upstream has the answer, or no longer wants one."""

    def __post_init__(self) -> None:
        self.ref = self.ref or str(self.number)


class Call(Struct, omit_defaults=True):
    # Fixed when the call is made.
    id: str
    upstream: str
    url: str
    method: str
    name: str
    started_at: float
    format: int = 1
    route: str = ""
    """The upstream's name."""
    driver: str = MODERN_DRIVER
    signature: str = ""
    """A digest of the upstream, the tool and the arguments."""
    arguments: dict[str, Raw] = {}
    """Only those named in `show_arguments`."""
    lock: str = ""
    """A digest of the values of the arguments named in `lock`."""
    caller: str = ""
    """Its name under `callers`."""
    user: str = ""
    """The subject that its JWT claims."""
    tenant: str = ""
    """A digest of that name, or of the proxy's own token that the caller showed."""
    context: str = ""
    """A digest of the headers that the upstream saw."""
    principal: str = ""
    """The same, of only those that name a user."""
    needs_client: bool = False
    """Polls need credentials that only the client has."""
    envelope: Raw = field(default_factory=lambda: Raw(b"{}"))
    trace: dict[str, str] = {}
    keep_on_cancel: bool = False

    # The upstream's side. Of two copies, the one that is further along counts.
    edition: int = 0
    """How often this side has changed."""
    phase: Phase = Phase.SENDING
    since: float = 0
    """When the phase began."""
    wraps_output: bool = False
    taskless: bool = False
    """It was sent in a form that cannot be answered with a task."""
    resume_from: str = ""
    """An event id of the upstream's stream. If the sender of a taskless call dies, it stands in for a task's id."""
    task_id: str = ""
    gives_handle: bool = False
    """The client takes the task's handle as its answer, and the proxy follows the task only for its lock."""
    sticky: bool = False
    """Polls need a cookie or a session that only the poller has."""
    status: str = ""
    message: str = ""
    poll_seconds: float | None = None
    refused_at: float = 0
    """When the upstream began to refuse the credentials."""
    missing_since: float = 0
    """When it began to deny the task. Stored, since polling may move between replicas meanwhile."""
    outcome: Outcome | None = None
    detail: str = ""
    is_error: bool = False
    """It completed with the tool's own `isError`."""
    result_bytes: int = 0
    """The size of a large result, for which room must be found before it is read back."""
    questions: list[Question] = []
    asked: int = 0
    rounds: int = 0

    # The replica that sends or polls. Once there is a task this is only a hint, as two pollers do no harm.
    poller: str = ""
    term: int = 0

    # The clients' and the operator's side. Copies add up.
    held: bool = False
    """Worth storing. A quick call never is."""
    tickets: list[Ticket] = []
    answers: dict[str, Raw] = {}
    """By `Question.ref`, on their way to the upstream. Stored only to reach another replica."""
    stream_limit: float | None = None
    """Learned from a cut."""
    cancelled_at: float = 0
    cancelled_by_operator: bool = False
    cancel_sent: bool = False
    released: bool = False

    @property
    def newest(self) -> Ticket:
        """The ticket that speaks for the client. An older one may be a request it has given up on."""
        for ticket in reversed(self.tickets):
            if ticket.closing is not Closing.LEFT:
                return ticket
        return self.tickets[-1]

    @property
    def relayed(self) -> bool:
        """The upstream speaks the client's own revision, so nothing is translated."""
        return self.driver != MODERN_DRIVER

    @property
    def interrupted(self) -> bool:
        """Given up because its sender seemed dead. The sender may yet say otherwise."""
        return self.detail == INTERRUPTED

    @property
    def delivered(self) -> bool:
        return self.delivered_to(self.newest)

    def delivered_to(self, ticket: Ticket) -> bool:
        return ticket.closing is Closing.DELIVERED and (ticket.reason != INTERRUPTED or self.interrupted)

    @property
    def awaited(self) -> bool:
        """Someone may still come for the outcome. A client must hear of an operator's cancel, but not of its own."""
        if self.cancelled_at and (not self.cancelled_by_operator or self.newest.closing is Closing.WITHDRAWN):
            return False
        return not self.delivered and self.outcome is not Outcome.NOT_STARTED

    @property
    def holds_lock(self) -> bool:
        """Until the upstream is known to be done."""
        in_doubt = self.outcome in (None, Outcome.UNKNOWN, Outcome.VANISHED) or self.detail in (HUNG_UP, FORGOTTEN)
        return bool(self.lock) and in_doubt and not self.released

    @property
    def settled(self) -> bool:
        """Nothing is left to do but replay its answer."""
        return self.phase is Phase.FINISHED and not self.awaited and not self.holds_lock

    @property
    def owes_cancel(self) -> bool:
        return bool(self.cancelled_at) and not self.cancel_sent

    @property
    def who(self) -> str:
        """The caller's name, or the subject of its JWT once the upstream has accepted that."""
        return self.caller or (self.user if self.task_id or self.outcome in WITH_PAYLOAD else "")

    @property
    def open_questions(self) -> list[Question]:
        return [question for question in self.questions if not question.answered]

    @property
    def lost_answers(self) -> list[Question]:
        """As the poller sees it. Another replica is not shown the answers that the poller has."""
        return [each for each in self.questions if each.answered and not (each.settled or each.ref in self.answers)]

    def is_attached_at(self, replicas: Container[str]) -> bool:
        return any(ticket.is_open_at(replicas) for ticket in self.tickets)

    def ticket(self, ticket_id: str) -> Ticket | None:
        for ticket in self.tickets:
            if ticket.id == ticket_id:
                return ticket
        return None


def in_order(tickets: list[Ticket]) -> list[Ticket]:
    """The first, and the latest few."""
    tickets = sorted(tickets, key=lambda each: (each.order, each.asked_at, each.id))
    return tickets[:1] + tickets[1:][1 - _TICKETS_KEPT :]
