"""A call's record. It is stored as JSON, so give each new field a default, and never rename a field.

A field that can change also needs a rule in `merge`, which combines two replicas' copies of a record. The exception is
the fields that `Call` groups as "the upstream's side", which are merged as one.
"""

from collections.abc import Container
from enum import StrEnum, auto
from math import inf

from msgspec import Raw, Struct, field

from mcp_task_proxy.core.clients import Client

TOOL_CALL = "tools/call"
MODERN_DRIVER = "modern"
JOB_SUFFIX = "-job"
"""The suffix of `Call.driver` for a job: a server's start, status and result tools, shown to clients as one tool.

The part before it, as in "modern-job", names the code that talks to that kind of upstream.
"""

CUTS_BEFORE_SHORTENING = 2
"""After a large result has been broken off on its way this many times, clients get a shortened one instead.

A single failure does not show that the result is too large: it may have been sent just before a gateway's timeout.
"""

_TICKETS_KEPT = 16
_LATE_SECONDS = 2


class Phase(StrEnum):
    QUEUED = auto()
    """The call is stored, or is about to be, and has not been sent. It waits for its locks, or for the store."""
    SENDING = auto()
    """The request is on its way or with the upstream, and there is no task yet."""
    ASKING = auto()
    """The upstream wants input before it starts."""
    POLLING = auto()
    PARKED = auto()
    """The task is not being polled, because polls need the client's credentials and the proxy has no valid ones."""
    UNREACHABLE = auto()
    """Polls failed for `upstream_outage_seconds`, and have stopped. A client's retry of the call starts them again."""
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
    """The causes of a call's end that affect the proxy's later decisions. `Call.detail` has the text for people."""

    INTERRUPTED = auto()
    """The replica that sent the call stopped, or seemed dead, before the upstream had given a task or an answer."""
    INTERNAL_ERROR = auto()
    HUNG_UP = auto()
    """The proxy cancelled a call that had no task by hanging up on the upstream. The tool may have run on."""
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
    """How a ticket (one client request) ended: with the call's outcome, or with a reason to stop waiting."""

    DELIVERED = auto()
    HANDED_OFF = auto()
    TIMED_OUT = auto()
    WITHDRAWN = auto()
    """The client cancelled."""
    LEFT = auto()
    """The client cancelled its request, but the call goes on, because another client is still waiting for it."""
    UNANSWERABLE = auto()
    """The upstream asked for input that this client cannot give."""
    ASKED = auto()
    """A modern client was sent the upstream's questions in `input_required`, and answers them with a new request."""
    ROUND = auto()
    """The client was sent `input_required` with no questions, which makes it go on waiting with a new request."""
    RESEND = auto()
    """The client was sent the JSON-RPC error code that makes its SDK retry the call by itself."""
    OUT_OF_CONTACT = auto()


class Ticket(Struct, omit_defaults=True, gc=False):
    """One client request that waits on a call."""

    id: str
    """A secret, which makes the event ids and the `requestState` that contain it impossible to guess."""
    request_id: str
    """The request's JSON-RPC id, as JSON text. `progress_token` is JSON text too."""
    revision: str
    asked_at: float
    order: int = 0
    """This request's position among the call's requests. `asked_at` cannot give that, as replicas' clocks differ."""
    client: Client = Client()
    session: str = ""
    """A digest of the client's session id. `identity` and `subject` are digests too."""
    identity: str = ""
    subject: str = ""
    tags: tuple[str, ...] = ()
    """Digests of the tool, its arguments and the caller. A retry has the same ones, and finds the call by them."""
    keys: dict[str, float] = {}
    """The digests of the request's idempotency keys, each with the seconds for which it stays valid after delivery."""
    pipeline: str = ""
    """A digest of the caller and the idempotency key that it sent, if any.

    Calls to different tools that share this digest are steps of one sequence, such as flash and then test. A later step
    does not mark an earlier step's result as out of date.
    """
    takes_tasks: bool = False
    """The client supports tasks: it is answered with the task's id, and polls by itself."""
    progress_token: str = ""
    abilities: tuple[str, ...] = ()
    joined: bool = False
    replayed: bool = False
    """This request is a retry that came after the call's outcome had been delivered.

    Answering it does not extend the life of the call's idempotency keys.
    """
    round: int = 0
    """How many times the client has been answered `input_required` in this call, before it sent this request."""
    stale: bool = False
    """This request is a retry, and another call has used the board since the first try, so the result may be stale."""

    stream: int = 0
    """How many streams (HTTP responses) this request has had. The fields down to `challenged` are about the latest."""
    replica: str = ""
    """The replica at which the stream is open, or was open when that replica died. Empty once the stream has ended."""
    opened_at: float = 0
    left_at: float = 0
    survived: float | None = None
    """How many seconds the stream had been open at the last write that is known to have reached the client."""
    progress: float = -1
    sent_away: bool = False
    """The proxy ended the stream itself, so the client should resume soon."""
    retry_seconds: float = 0
    """How long the client was told to wait before it resumes."""
    answer_cut: bool = False
    """The answer on this stream was broken off. This overrides another replica's record that it was delivered."""
    challenged: bool = False
    """The client has tried to resume this stream and was answered 401, to make it renew its token."""

    closing: Closing | None = None
    reason: str = ""
    """Why the request ended, as text for people to read."""
    told_interrupted: bool = False
    """The client was told `unknown` because the replica that sent the call seemed dead. The real outcome may follow."""

    def is_open_at(self, replicas: Container[str]) -> bool:
        return self.replica in replicas and not self.closing

    def is_waiting(self, replicas: Container[str], now: float) -> bool:
        """Whether the client still waits for its answer: on a stream at one of `replicas`, or about to resume one."""
        return not self.closing and (self.replica in replicas or self.is_returning(now))

    def is_returning(self, now: float) -> bool:
        """Whether the proxy ended the ticket's stream, and its client is not yet overdue with the next request."""
        return self.sent_away and not self.replica and now < self.left_at + self.retry_seconds + _LATE_SECONDS


class Question(Struct, omit_defaults=True):
    number: int
    """The question's serial number in its call. An SSE event id has the last one sent, so a resume skips those seen."""
    key: str
    request: Raw
    ref: str = ""
    """The name by which an answer refers to this question. All replicas agree on it, even if `number` changes."""
    pushed: bool = False
    """A legacy upstream sent this question as a JSON-RPC request, which is relayed unchanged, as is the reply."""
    relayed: bool = False
    """The question has already been passed to the calling client on its session's GET stream.

    It is therefore not sent to that session again on the call's own response.
    """
    answered: bool = False
    settled: bool = False
    """The upstream has received the client's answer to this question, or has withdrawn the question."""

    def __post_init__(self) -> None:
        self.ref = self.ref or str(self.number)


class Board(Struct, frozen=True, omit_defaults=True, gc=False):
    """One thing to lock, such as a device or a port, as named by a tool call's arguments."""

    key: str
    """A digest of the argument values that name the board. Case, spaces and the form of numbers do not affect it."""
    values: tuple[str, ...] = ()
    """The values that name the board, as the client spelled them, if `show_arguments` allows them to be stored."""


class Locking(Struct, frozen=True, omit_defaults=True, gc=False):
    """The boards that a call locks, and how long it may wait for them and keep them.

    `queued_at` is 0 only if the tool has no lock configured.
    """

    boards: tuple[Board, ...] = ()
    group: str = ""
    owner: str = ""
    """A digest of the caller, for whom the locked boards stay reserved for `reserve_seconds` after the call."""
    queued_at: float = 0
    """The time by which the queue is ordered: the call's arrival, or that of an earlier call whose place it took over.
    """
    wait_until: float = 0
    reserve_seconds: float = 0
    holds_after_cancel: bool = False
    behind: tuple[str, ...] = ()
    """The ids of the calls that this one must wait for, because an older release had locked its boards for them."""


class Call(Struct, omit_defaults=True):
    """The record of one request to the upstream: its task, its outcome, and the clients that wait for it."""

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
    """A digest of what the call locks, if anything. Older releases (store format 2) had this but no `locking`."""
    locking: Locking = Locking()
    caller: str = ""
    """The caller's name in the setting `callers`."""
    user: str = ""
    """The subject that the caller's JWT claims."""
    tenant: str = ""
    """A digest of the caller's name, or of the token with which the caller authenticated to the proxy itself."""
    context: str = ""
    """A digest of the headers that the upstream saw."""
    principal: str = ""
    """A digest of only those headers that name a user."""
    needs_client: bool = False
    """The call's task can be polled only with the client's credentials, which are never stored."""
    envelope: Raw = field(default_factory=lambda: Raw(b"{}"))
    trace: dict[str, str] = {}
    keep_on_cancel: bool = False

    # These fields are the upstream's side of the call: they follow the request and its task. When two replicas' copies
    # are merged, they are all taken from the copy that is further along.
    edition: int = 0
    """How often the upstream's side of the call has changed. A merge uses it to tell which copy is further along."""
    phase: Phase = Phase.SENDING
    since: float = 0
    """When the phase began."""
    turn_at: float = 0
    """When the call left the queue."""
    streak: int = 0
    """How many calls in a row, counting this one, the caller has run on its reserved board while others waited."""
    wraps_output: bool = False
    taskless: bool = False
    """The request did not ask the upstream for a task, so its result can come only on the request's own response."""
    request_number: int = 0
    """The JSON-RPC id of the request sent to a legacy upstream, or 0 if an older release sent it with a string id."""
    resume_from: str = ""
    """The last event id of the upstream's stream. If the replica reading the stream dies, another resumes from it."""
    task_id: str = ""
    gives_handle: bool = False
    """The client is answered with the task's id, and polls by itself.

    The proxy polls too, because the call's lock and idempotency key last until the task has ended.
    """
    handle: str = ""
    """The upstream's answer with the task's id, as JSON text. It is kept so that a retry gets the same task."""
    sticky: bool = False
    """Polls need a cookie or a session that only the replica which now polls has."""
    status: str = ""
    message: str = ""
    poll_seconds: float | None = None
    ttl_seconds: float | None = None
    """The task's time to live, as the upstream stated it on creating the task, or None if it set no limit."""
    refused_at: float = 0
    """When the upstream began to refuse the credentials."""
    missing_since: float = 0
    """When the upstream began to answer "no such task". This is stored, since polling may move to another replica."""
    failing_since: float = 0
    """When polls began to fail, or 0 while they succeed."""
    failure: str = ""
    """Why the latest poll failed."""
    outcome: Outcome | None = None
    reason: Reason | None = None
    detail: str = ""
    """Why the call ended or is unreachable, in words for people. No decision depends on this text."""
    unread_answer: str = ""
    """The beginning of an answer that arrived but could not be read. Only the operator is shown it."""
    repeat_of: str = ""
    """The id of the earlier call that this one turned out to retry, if any. This call is then never sent."""
    is_error: bool = False
    """The call completed, and its result has the tool's own `isError`."""
    result_bytes: int = 0
    """The size of the result if it is large, or else 0. That much memory is reserved before the result is read back."""
    questions: list[Question] = []
    asked: int = 0
    rounds: int = 0

    # `poller` is the replica that sends or polls the call. Once there is a task, replicas need not agree on it, since
    # polling twice does no harm. `term` counts the changes of poller, so that a merge keeps the latest.
    poller: str = ""
    term: int = 0

    # Clients and operators change the fields below. When two replicas' copies are merged, the changes of both are kept.
    held: bool = False
    """The call is kept in the store, and can outlive its response. A call that is answered quickly is never stored."""
    tickets: list[Ticket] = []
    answers: dict[str, Raw] = {}
    """The client's answers that have yet to go upstream, by `Question.ref`.

    They are stored only if another replica polls the task, and so has to send them.
    """
    stream_limit: float | None = None
    """How many seconds the call's streams may last, as estimated after a gateway broke one off."""
    delivered_at: float = 0
    cut_answers: int = 0
    """How many times the call's large answer was broken off on its way to a client. See `is_shortened`."""
    cancelled_at: float = 0
    cancelled_by_operator: bool = False
    cancelling_operator: str = ""
    """The operator who cancelled the call, as `user@host`."""
    cancel_sent: bool = False
    released: bool = False
    released_at: float = 0
    clock_jumped_at: float = 0
    """When the clock last jumped forward, as after the machine slept.

    The call's retention starts again from then, since no client could fetch it during the skipped time.
    """
    freed: tuple[str, ...] = ()
    """The keys of the boards that an operator has released one by one."""
    superseded: bool = False
    """A later call has used this call's board, or has taken over this call's place in the board's queue.

    In the first case this call's result is out of date, so a retry gets an error that quotes the result. In the second,
    the place is no longer kept for a retry.
    """
    sender_lost: bool = False
    """The replica that was to send this queued call seemed dead. If it only paused, this flag stops it from sending."""

    @property
    def newest(self) -> Ticket:
        """The ticket (client request) that decides whether the call counts as delivered, cancelled or abandoned.

        That is the latest one, since a client that retries has given up on its earlier request. A ticket is skipped if
        its client cancelled it while another client went on waiting (`LEFT`).
        """
        for ticket in reversed(self.tickets):
            if ticket.closing is not Closing.LEFT:
                return ticket
        return self.tickets[-1]

    @property
    def relayed(self) -> bool:
        """Whether a legacy client's call goes to a legacy upstream, so that nothing is translated."""
        return not self.driver.startswith(MODERN_DRIVER)

    @property
    def is_job(self) -> bool:
        return self.driver.endswith(JOB_SUFFIX)

    @property
    def interrupted(self) -> bool:
        """Whether the call was ended as `unknown` because the replica that sent it seemed dead.

        If that replica is in fact alive, it can still replace `unknown` with the real outcome.
        """
        return self.reason is Reason.INTERRUPTED

    @property
    def delivered(self) -> bool:
        return self.delivered_to(self.newest)

    def delivered_to(self, ticket: Ticket) -> bool:
        return ticket.closing is Closing.DELIVERED and (self.interrupted or not ticket.told_interrupted)

    @property
    def undelivered(self) -> bool:
        """Whether the call has ended, its tool ran or may have run, and its client has not been told the outcome."""
        return self.outcome not in (None, Outcome.CANCELLED, Outcome.NOT_STARTED) and not self.delivered

    @property
    def awaited(self) -> bool:
        """Whether a client may still come for the outcome.

        A client that cancelled the call will not. If an operator cancelled it, the client still has to be told.
        """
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
        """Whether the call's place in the lock queue is kept for a retry, because the proxy stopped while it waited."""
        return self.reason is Reason.STOPPED_IN_QUEUE and self.since < self.locking.wait_until and not self.superseded

    @property
    def may_go_stale(self) -> bool:
        """Whether a retry could still fetch this call's result, which a later call on its board would make outdated.

        Even a delivered result counts, because the client may turn out to have missed it, and then retries. An
        unfinished call counts if its lock was released, because another call can then use the board before the result
        arrives.
        """
        may_have_result = self.outcome is Outcome.COMPLETED or (self.released and not self.outcome)
        return bool(self.lock) and not self.superseded and may_have_result

    @property
    def reserved_until(self) -> float:
        """Until when the boards that an ended call had locked stay reserved for its caller, or 0 if they do not."""
        is_reserved = self.outcome not in (None, Outcome.NOT_STARTED) and not (self.released or self.freed)
        return self.since + self.locking.reserve_seconds if is_reserved and self.locking.reserve_seconds else 0

    @property
    def settled(self) -> bool:
        """Whether nothing is left to do for the call, except to send its answer again if a client resumes."""
        return self.is_done and not self.may_go_stale

    @property
    def is_done(self) -> bool:
        """Whether the call has ended, no client is expected to come for its outcome, and it holds no lock."""
        return self.phase is Phase.FINISHED and not (self.awaited or self.holds_lock)

    @property
    def counts_for_quota(self) -> bool:
        """Whether the call counts towards its caller's `max_held_calls`.

        A call stops counting when an operator releases it. That is the way to free the quota of a call that cannot be
        polled, because its client never came back with credentials.
        """
        return self.method == TOOL_CALL and not (self.outcome or self.released)

    @property
    def is_stalled(self) -> bool:
        return self.phase in (Phase.PARKED, Phase.UNREACHABLE)

    @property
    def is_shortened(self) -> bool:
        """Whether sending the whole result has failed so often that the proxy now sends only its beginning."""
        return self.cut_answers >= CUTS_BEFORE_SHORTENING

    @property
    def owes_cancel(self) -> bool:
        return bool(self.cancelled_at) and not self.cancel_sent

    @property
    def cancel_given_up(self) -> bool:
        """Whether the call was cancelled, but the proxy has since given up on reaching the upstream.

        The task may still be running, so an operator is allowed to cancel the call again.
        """
        return self.phase is Phase.UNREACHABLE and 0 < self.cancelled_at <= self.since

    @property
    def who(self) -> str:
        """The caller's name, or else the subject of its JWT, or the empty string.

        The proxy does not verify JWTs, so the subject is given only once the upstream has accepted the call.
        """
        return self.caller or (self.user if self.task_id or self.outcome in WITH_PAYLOAD else "")

    @property
    def open_questions(self) -> list[Question]:
        return [question for question in self.questions if not question.answered]

    @property
    def lost_answers(self) -> list[Question]:
        """The questions that were answered, but whose answers are neither in this copy nor with the upstream.

        This is meaningful only at the replica that polls the task. That replica leaves answers out of the store, so
        other replicas' copies lack them anyway.
        """
        return [each for each in self.questions if each.answered and not (each.settled or each.ref in self.answers)]

    @property
    def keys(self) -> dict[str, float]:
        """The idempotency keys of the call's requests, each with the seconds for which it lasts after delivery.

        A call that is known not to have run has none, so that a retry of it runs.
        """
        if self.outcome is Outcome.NOT_STARTED or self.reason is Reason.NOT_RUN:
            return {}
        return {key: seconds for ticket in self.tickets for key, seconds in ticket.keys.items()}

    def keyed_until(self, keys: Container[str]) -> float:
        """Until when a request with one of these idempotency keys gets this call's result, and does not run again."""
        lasting = [seconds for key, seconds in self.keys.items() if key in keys]
        if not lasting:
            return -inf
        return max(self.since, self.delivered_at) + max(lasting) if self.outcome else inf

    def questions_for(self, ticket: Ticket) -> list[Question]:
        """The upstream's unanswered questions to send to this client, less any that it has had on its GET stream."""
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
