"""The events that can happen to a call. The module `call` says what each one does to the call's record."""

from msgspec import Raw, Struct

from mcp_task_proxy.core.record import Closing, Locking, Outcome, Reason, Ticket
from mcp_task_proxy.wire.tasks import Task
from mcp_task_proxy.wire.values import Object


class Event(Struct, frozen=True, tag=True):
    pass


# These events come from a client.


class Attached(Event, frozen=True):
    """An HTTP response has opened for the call: for a new client request (`ticket`), or to resume an earlier one."""

    ticket: Ticket
    stream: int
    replica: str
    after_cut: bool = False


class Detached(Event, frozen=True):
    ticket: str
    stream: int
    cut: bool
    progress: float = -1
    survived: float | None = None
    retry_seconds: float = 0


class AnswerCut(Event, frozen=True):
    """A stream broke before its client had all of a large answer, perhaps after the proxy had written it whole."""

    ticket: str
    stream: int
    cannot_fit: bool = False
    """The answer failed although it had all the time that the gateway allows, so another try would fail too."""


class ResumeUnauthorized(Event, frozen=True):
    """A client's request to resume a stream was answered with the upstream's 401, so that it renews its token."""

    ticket: str


class Closed(Event, frozen=True):
    ticket: str
    closing: Closing
    reason: str = ""
    alive: frozenset[str] = frozenset()
    """For a cancel: the replicas that are running. Only another client at one of these counts as still waiting."""
    interrupted: bool = False
    """The client was given the outcome `unknown`, because the replica that sent the call upstream seemed dead.

    If that replica has only paused, the real outcome may still follow.
    """


class Answered(Event, frozen=True):
    ref: str
    answer: Raw


# These events come from an operator, or from the clock.


class CancelOrdered(Event, frozen=True):
    operator: str = ""


class ClockJumped(Event, frozen=True):
    """This replica's clock has jumped forward, because its machine slept or the store's clock was set."""


class Released(Event, frozen=True):
    """An operator, or `lock_expiry_seconds`, has freed the call's lock, whether or not its operation has stopped."""

    board: str = ""
    """The key of the one board to free. If it is empty, all the call's boards are freed."""
    expired: bool = False


# These events come from the upstream.


class InputRequired(Event, frozen=True):
    """The upstream asked for input before it made a task."""

    requests: Object


class Pushed(Event, frozen=True):
    """A legacy upstream sent the client a question, such as an elicitation, as a JSON-RPC request of its own."""

    key: str
    request: Raw
    relayed: bool = False


class Resumable(Event, frozen=True):
    """A legacy upstream's stream has an event id, from which another process could resume the stream."""

    event_id: str


class TaskCreated(Event, frozen=True):
    task: Task
    sticky: bool = False
    handle: str = ""
    """The upstream's answer with the task's id, as JSON text, if the client asked for that to poll the task itself."""


class Reported(Event, frozen=True):
    task: Task


class Missed(Event, frozen=True):
    """A poll was told that there is no such task."""


class AnswersSent(Event, frozen=True):
    keys: frozenset[str]
    accepted: bool


class AnswersLost(Event, frozen=True):
    """The client's answers to the upstream's questions were lost when another replica took over polling the task."""


class CancelSent(Event, frozen=True):
    pass


class CredentialsRefused(Event, frozen=True):
    pass


class PollFailed(Event, frozen=True):
    reason: str
    unread_answer: str = ""


class PollsRecovered(Event, frozen=True):
    pass


class ContactLost(Event, frozen=True):
    reason: str


class Ended(Event, frozen=True):
    outcome: Outcome
    detail: str = ""
    is_error: bool = False
    result_bytes: int = 0
    reason: Reason | None = None
    unread_answer: str = ""
    repeat_of: str = ""


# These events come from the proxy itself.


class Sent(Event, frozen=True):
    """The request is going out: for the first time, or as the next round of an `input_required` exchange."""

    wraps_output: bool = False
    taskless: bool = False
    request_number: int = 0


class Queued(Event, frozen=True):
    """The call must wait to be sent. If it had left the queue but has not been sent, it goes back there."""


class TurnTaken(Event, frozen=True):
    """The call leaves the queue, since this replica knows of no other call that has locked its boards.

    The request is not sent yet. First this change is stored, and the other replicas' records are checked for such a
    call.
    """

    streak: int = 0


class Locked(Event, frozen=True):
    """A call that was already running has been found to need a lock, which was configured after it began."""

    locking: Locking


class Superseded(Event, frozen=True):
    """A later call has used this call's board, or has taken over the place that this call had in the board's queue."""


class Held(Event, frozen=True):
    """The call is to be kept in the store from now on, so that its client can come back for it later."""


class Claimed(Event, frozen=True):
    """`replica` has the client's credentials, and polls the task from now on."""

    replica: str


class Adopted(Event, frozen=True):
    """The replica that sent or polled the call seems dead, and `replica` takes charge of it."""

    replica: str


# These events leave the call as it is, and exist only for the observers (logs, metrics and so on).


class Refused(Event, frozen=True):
    """The request was turned down before it became a call."""

    reason: str


class AccessDenied(Event, frozen=True):
    pass


class LargeEventSent(Event, frozen=True):
    size: int


class Merged(Event, frozen=True):
    """Changes that another process stored have been merged into this replica's copy of the call."""


class Expired(Event, frozen=True):
    """The proxy has stopped keeping the call, although no client got its outcome, or it never had one."""


class InternalError(Event, frozen=True):
    pass
