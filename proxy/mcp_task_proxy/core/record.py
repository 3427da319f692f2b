"""A call's record. Its JSON form is the store's format: add fields with defaults, and rename none.

A field that can change also needs a rule in `merge`, unless it belongs to the upstream's side.
"""

from collections.abc import Container
from enum import StrEnum, auto
from math import inf

from msgspec import Raw, Struct, field

from mcp_task_proxy.core.clients import Client

TOOL_CALL = "tools/call"
MODERN_DRIVER = "modern"
JOB_SUFFIX = "-job"
"""A job's driver is named after the driver that it sends its requests through, with this added."""

CUTS_BEFORE_SHORTENING = 2
"""One cut may be an accident, or come of an answer that began late in its response."""

_TICKETS_KEPT = 16
_LATE_SECONDS = 2


class Phase(StrEnum):
    QUEUED = auto()
    """The call is recorded, and has not been sent. It waits for its boards, or for the store."""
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
    """The upstream answered the request at once with a JSON-RPC error."""
    FAILED = auto()
    CANCELLED = auto()
    VANISHED = auto()
    UNKNOWN = auto()
    NOT_STARTED = auto()


WITH_PAYLOAD = (Outcome.COMPLETED, Outcome.ERROR, Outcome.FAILED)


class Reason(StrEnum):
    """Why a call ended, where the proxy's later decisions depend on that. People read `Call.detail` instead."""

    INTERRUPTED = auto()
    """The call's sender stopped, or seemed dead, before the upstream had given a task or an answer."""
    INTERNAL_ERROR = auto()
    HUNG_UP = auto()
    """A call with no task was cancelled by hanging up, which the tool may ignore."""
    FORGOTTEN = auto()
    """After a cancel the upstream no longer knew the task."""
    UNCONFIRMED = auto()
    """The upstream ended the task after a cancel, but says that its operation may be going on."""
    NOT_RUN = auto()
    """The upstream answered without running the tool: it refused the request, or asked the client for input."""
    STOPPED_IN_QUEUE = auto()
    """The replica that had the request stopped before sending it."""


UNCONFIRMED_STOPS = (Reason.HUNG_UP, Reason.FORGOTTEN, Reason.UNCONFIRMED)
"""The reasons for a `cancelled` outcome that do not show that the operation has stopped."""

DETAILS = {
    Reason.INTERRUPTED: "the proxy stopped before the upstream had answered",
    Reason.INTERNAL_ERROR: "the proxy hit an internal error, which is in its log",
    Reason.HUNG_UP: "the proxy hung up on the upstream",
    Reason.FORGOTTEN: "the upstream has forgotten the task, without confirming that it stopped",
    Reason.UNCONFIRMED: "the upstream passed the cancel on, but nothing confirmed that the operation stopped",
    Reason.STOPPED_IN_QUEUE: "the proxy stopped first. A repeat that comes soon keeps its place in any queue",
}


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
    """A modern client was sent `input_required` with no questions, only so that it comes back with a new request."""
    RESEND = auto()
    """The client was sent the error on which it repeats the call by itself."""
    OUT_OF_CONTACT = auto()


class Ticket(Struct, omit_defaults=True, gc=False):
    """One client request that waits on a call."""

    id: str
    """The id is a secret. It makes the ticket's event ids and its `requestState` unguessable."""
    request_id: str
    """The request's JSON-RPC id, as JSON text. `progress_token` is JSON text too."""
    revision: str
    asked_at: float
    order: int = 0
    """The ticket's place among those of its call. `asked_at` cannot tell, since replicas' clocks may disagree."""
    client: Client = Client()
    session: str = ""
    """A digest of the client's session id. `identity` and `subject` are digests too."""
    identity: str = ""
    subject: str = ""
    tags: tuple[str, ...] = ()
    """The digests by which a repeat of this request finds the call."""
    keys: dict[str, float] = {}
    """The digests that find the call even after its delivery, each with the seconds for which it does."""
    takes_tasks: bool = False
    """The client takes a task's handle as its answer, and polls by itself."""
    progress_token: str = ""
    abilities: tuple[str, ...] = ()
    joined: bool = False
    replayed: bool = False
    """The request joined after the outcome had been delivered, so its own delivery does not make a key last longer."""
    round: int = 0
    """How many `input_required` results led to this request."""
    stale: bool = False
    """The request joined after another call had been given the board, so the result may no longer describe it."""

    stream: int = 0
    """How many streams the ticket has had. The fields from here to `challenged` describe the latest stream."""
    replica: str = ""
    """The replica at which the stream is open, or was open when that replica died. Empty once the stream has ended."""
    opened_at: float = 0
    left_at: float = 0
    survived: float | None = None
    """The stream's age at the last write that is known to have reached the client."""
    progress: float = -1
    sent_away: bool = False
    """The proxy ended the stream itself, so the client should resume soon."""
    retry_seconds: float = 0
    """How long the client was told to wait before it resumes."""
    answer_cut: bool = False
    """The stream's answer did not arrive whole, even if a copy of the record says that it was delivered."""
    challenged: bool = False
    """Since the stream ended, a resume has been answered 401, so that the client renews its token."""

    closing: Closing | None = None
    reason: str = ""
    """Why the ticket was closed, in words for people."""
    told_interrupted: bool = False
    """The outcome delivered was that of an interrupted call, which a real outcome may yet replace."""

    def is_open_at(self, replicas: Container[str]) -> bool:
        return self.replica in replicas and not self.closing

    def is_waiting(self, replicas: Container[str], now: float) -> bool:
        """Whether the client still waits for its answer, on a stream or between two."""
        return not self.closing and (self.replica in replicas or self.is_returning(now))

    def is_returning(self, now: float) -> bool:
        """Whether the proxy ended the ticket's stream, and its client is not yet overdue with the next request."""
        return self.sent_away and not self.replica and now < self.left_at + self.retry_seconds + _LATE_SECONDS


class Question(Struct, omit_defaults=True):
    number: int
    """The numbers rise through a call, so that an event id can say which questions a client has been sent."""
    key: str
    request: Raw
    ref: str = ""
    """The name by which an answer refers to the question. Replicas agree on it, so no answer goes to a wrong one."""
    pushed: bool = False
    """The question is a legacy upstream's own request. It and the client's reply are relayed unchanged."""
    relayed: bool = False
    """The question went to the session that made the call on its GET stream, so only other sessions are asked it."""
    answered: bool = False
    settled: bool = False
    """The upstream has the answer, or no longer wants one."""

    def __post_init__(self) -> None:
        self.ref = self.ref or str(self.number)


class Board(Struct, frozen=True, omit_defaults=True, gc=False):
    """One thing to lock."""

    key: str
    """A digest of the values that name it, the same however they are spelled."""
    values: tuple[str, ...] = ()
    """Those values as the client spelled them, if `show_arguments` allows them to be stored."""


class Locking(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a call asks of its boards. `queued_at` is set for every call of a tool that takes locks."""

    boards: tuple[Board, ...] = ()
    group: str = ""
    owner: str = ""
    """A digest of the caller, for whom the boards are reserved afterwards."""
    queued_at: float = 0
    """The call's place in the queue: when it arrived, or when the call did whose place it took over."""
    wait_until: float = 0
    reserve_seconds: float = 0
    holds_after_cancel: bool = False
    behind: tuple[str, ...] = ()
    """The ids of the calls of store format 2 that had one of the boards when this call arrived."""


class Call(Struct, omit_defaults=True):
    """One request to the upstream, and all that follows from it."""

    # These fields are fixed when the call is made.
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
    """The arguments named in `show_arguments`. No others are stored."""
    lock: str = ""
    """A digest of what the call locks, or empty if it locks nothing. It is all that store format 2 kept of a lock."""
    locking: Locking = Locking()
    caller: str = ""
    """The caller's name in the setting `callers`."""
    user: str = ""
    """The subject that the caller's JWT claims."""
    tenant: str = ""
    """A digest of the caller's name, or of the proxy's own token that the caller showed."""
    context: str = ""
    """A digest of the headers that the upstream saw."""
    principal: str = ""
    """A digest of only those headers that name a user."""
    needs_client: bool = False
    """Polls need credentials that only the client has."""
    envelope: Raw = field(default_factory=lambda: Raw(b"{}"))
    trace: dict[str, str] = {}
    keep_on_cancel: bool = False

    # These fields are the upstream's side of the call. A merge takes them all from the copy that is further along.
    edition: int = 0
    """How often the upstream's side has changed."""
    phase: Phase = Phase.SENDING
    since: float = 0
    """When the phase began."""
    turn_at: float = 0
    """When the call left the queue."""
    streak: int = 0
    """How many calls in a row, up to this one, its caller has made on a reservation while another caller waited."""
    wraps_output: bool = False
    taskless: bool = False
    """The request was sent in a form that cannot be answered with a task."""
    request_number: int = 0
    """The id under which the request went to a legacy upstream. A call of format 2 has 0, and had a string id."""
    resume_from: str = ""
    """An event id of the upstream's stream. If the sender of a taskless call dies, it stands in for a task's id."""
    task_id: str = ""
    gives_handle: bool = False
    """The client takes the task's handle as its answer, and the proxy follows the task for its lock or key."""
    handle: str = ""
    """That handle, as JSON text, which a repeat gets too."""
    sticky: bool = False
    """Polls need a cookie or a session that only the poller has."""
    status: str = ""
    message: str = ""
    poll_seconds: float | None = None
    ttl_seconds: float | None = None
    """How long the upstream said it would keep the task when it made it, if it set a limit."""
    refused_at: float = 0
    """When the upstream began to refuse the credentials."""
    missing_since: float = 0
    """When the upstream began to deny the task. This is stored, since polling may move to another replica."""
    failing_since: float = 0
    """When polls began to fail, or 0 while they succeed."""
    failure: str = ""
    """Why the latest poll failed."""
    outcome: Outcome | None = None
    reason: Reason | None = None
    detail: str = ""
    """Why the call ended or is unreachable, in words for people. No decision reads them."""
    unread_answer: str = ""
    """The beginning of an answer that arrived but could not be read. Only the operator is shown it."""
    repeat_of: str = ""
    """The id of the earlier call that this one turned out to repeat before it was sent. Its tickets move there."""
    is_error: bool = False
    """The call completed, and its result has the tool's own `isError`."""
    result_bytes: int = 0
    """The size of a large result, for which room must be found before it is read back."""
    questions: list[Question] = []
    asked: int = 0
    rounds: int = 0

    # `poller` is the replica that sends or polls. Once there is a task it is only a hint, as two pollers do no harm.
    poller: str = ""
    term: int = 0

    # These fields are the clients' and the operator's side of the call. A merge keeps what either copy has.
    held: bool = False
    """The call is kept in the store, and can outlive its response. A quick call is not held."""
    tickets: list[Ticket] = []
    answers: dict[str, Raw] = {}
    """The client's answers that have yet to go upstream, by `Question.ref`. They are stored only to reach a peer."""
    stream_limit: float | None = None
    """How long a stream may last, as learned from a gateway that cut one."""
    delivered_at: float = 0
    cut_answers: int = 0
    """How often its large answer was cut on the way. See `is_shortened`."""
    cancelled_at: float = 0
    cancelled_by_operator: bool = False
    cancelling_operator: str = ""
    """Who gave that order, as `user@host`."""
    cancel_sent: bool = False
    released: bool = False
    released_at: float = 0
    clock_jumped_at: float = 0
    """Retention starts again from this time, since no client could come for the call in the time that was skipped."""
    freed: tuple[str, ...] = ()
    """The keys of the boards that an operator has released one by one."""
    superseded: bool = False
    """A later call has been given this call's board, or its place in the queue."""
    sender_lost: bool = False
    """A replica took the sender of this queued call for dead. A sender that finds this stored does not send."""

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
        return not self.driver.startswith(MODERN_DRIVER)

    @property
    def is_job(self) -> bool:
        return self.driver.endswith(JOB_SUFFIX)

    @property
    def interrupted(self) -> bool:
        """Whether the call was given up because its sender seemed dead. A sender that lives may yet replace that."""
        return self.reason is Reason.INTERRUPTED

    @property
    def delivered(self) -> bool:
        return self.delivered_to(self.newest)

    def delivered_to(self, ticket: Ticket) -> bool:
        return ticket.closing is Closing.DELIVERED and (self.interrupted or not ticket.told_interrupted)

    @property
    def undelivered(self) -> bool:
        """Whether the call ran, or may have run, to an outcome that its client has not been given."""
        return self.outcome not in (None, Outcome.CANCELLED, Outcome.NOT_STARTED) and not self.delivered

    @property
    def awaited(self) -> bool:
        """Whether a client may still come for the outcome. It must hear of an operator's cancel, but not of its own."""
        if self.cancelled_at and (not self.cancelled_by_operator or self.newest.closing is Closing.WITHDRAWN):
            return False
        return not self.delivered and self.outcome is not Outcome.NOT_STARTED

    @property
    def in_doubt(self) -> bool:
        """Whether the call has ended with nothing to show that its operation has stopped."""
        return self.outcome in (Outcome.UNKNOWN, Outcome.VANISHED) or self.reason in UNCONFIRMED_STOPS

    @property
    def holds_lock(self) -> bool:
        """A call holds its lock until its operation is known to have stopped, or an operator releases it."""
        if not self.lock or self.released or self.phase is Phase.QUEUED:
            return False
        distrusts_cancel = self.locking.holds_after_cancel and self.outcome is Outcome.CANCELLED and bool(self.task_id)
        return self.outcome is None or self.in_doubt or distrusts_cancel

    @property
    def keeps_place(self) -> bool:
        """Whether the call ended in a queue through no fault of its client, whose repeat may take over its place."""
        return self.reason is Reason.STOPPED_IN_QUEUE and self.since < self.locking.wait_until and not self.superseded

    @property
    def may_go_stale(self) -> bool:
        """Whether a repeat could still fetch the call's result, and take it for the present state of its board."""
        if not self.lock or self.superseded or self.outcome is not Outcome.COMPLETED:
            return False
        return self.awaited or any(self.keys.values())

    @property
    def reserved_until(self) -> float:
        """Until when the boards of a call that has ended stay with its caller."""
        is_reserved = self.outcome not in (None, Outcome.NOT_STARTED) and not (self.released or self.freed)
        return self.since + self.locking.reserve_seconds if is_reserved and self.locking.reserve_seconds else 0

    @property
    def settled(self) -> bool:
        """Whether nothing is left to do for the call, except to send its answer again to a client that resumes."""
        return self.phase is Phase.FINISHED and not (self.awaited or self.holds_lock or self.may_go_stale)

    @property
    def counts_for_quota(self) -> bool:
        """An operator's release also frees the caller's quota, which nothing else could do for a parked call."""
        return self.method == TOOL_CALL and not (self.outcome or self.released)

    @property
    def is_stalled(self) -> bool:
        return self.phase in (Phase.PARKED, Phase.UNREACHABLE)

    @property
    def is_shortened(self) -> bool:
        """Whether the result cannot get through, so that clients get only its beginning."""
        return self.cut_answers >= CUTS_BEFORE_SHORTENING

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
        """The answered questions whose answers this copy lacks. Only the poller can tell, as it keeps answers back."""
        return [each for each in self.questions if each.answered and not (each.settled or each.ref in self.answers)]

    @property
    def keys(self) -> dict[str, float]:
        """The keys of all its tickets. A call that is known not to have run has none, so that its repeat runs."""
        if self.outcome is Outcome.NOT_STARTED or self.reason is Reason.NOT_RUN:
            return {}
        return {key: seconds for ticket in self.tickets for key, seconds in ticket.keys.items()}

    def keyed_until(self, keys: Container[str]) -> float:
        """Until when a request with these keys joins the call."""
        lasting = [seconds for key, seconds in self.keys.items() if key in keys]
        if not lasting:
            return -inf
        return max(self.since, self.delivered_at) + max(lasting) if self.outcome else inf

    def questions_for(self, ticket: Ticket) -> list[Question]:
        """The open questions that have to reach the ticket's client on the ticket's own response."""
        has_relayed_ones = ticket.session == self.tickets[0].session
        return [each for each in self.open_questions if not (each.relayed and has_relayed_ones)]

    def gives_handle_to(self, ticket: Ticket) -> bool:
        return self.gives_handle and ticket.takes_tasks

    def is_attached_at(self, replicas: Container[str]) -> bool:
        return any(ticket.is_open_at(replicas) for ticket in self.tickets)

    def ticket(self, ticket_id: str) -> Ticket | None:
        for ticket in self.tickets:
            if ticket.id == ticket_id:
                return ticket
        return None


def in_order(tickets: list[Ticket]) -> list[Ticket]:
    """Sort the tickets, and keep only the first and the latest few, so that a record's size is bounded."""
    tickets = sorted(tickets, key=lambda each: (each.order, each.asked_at, each.id))
    return tickets[:1] + tickets[1:][1 - _TICKETS_KEPT :]
