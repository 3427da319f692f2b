"""The client table: what each kind of client can do, which its revision does not say. Only it names clients."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from mcp_task_proxy.limits import MIB
from mcp_task_proxy.settings import ClientSettings
from mcp_task_proxy.translate.revisions import MODERN, Revision

_LATE_SHARE = 0.15
_CROSSING_SECONDS = 0.2


class Client(Struct, frozen=True, omit_defaults=True, gc=False):
    """What a client can do. This is stored with each ticket, so that every replica treats the request alike."""

    resumes: bool | None = None
    """Whether it resumes a stream that ends early. None if that is unknown, so that its revision decides."""
    default_deadlines: tuple[float, ...] = ()
    """When it gives up on a call by default. There are several if different frameworks look the same on the wire."""
    gives_up_silently: bool = False
    """At its deadline it neither cancels nor hangs up, so its request still looks attached."""
    deadline: float | None = None
    """When it gives up on a call, if the operator's settings say."""
    redirects: int = 5
    """How many redirects it follows for one request."""
    rounds: int = 0
    """How often it continues after an `input_required` result."""
    largest_event: int | None = None
    """It fails on an SSE event of more bytes than this."""
    resend_code: int | None = None
    """On an error with this code it replaces its session, and sends the call again."""
    takes_retry_field: bool = True
    forgets_event_id: bool = False
    """After it renews a token, it resumes without `Last-Event-ID`."""

    def can_resume(self, revision: Revision) -> bool:
        return revision.resumes if self.resumes is None else self.resumes

    def surely_resumes(self, revision: Revision) -> bool:
        """Whether the client can be relied on to resume. The modern revision leaves that to the table."""
        return bool(self.resumes) if revision.modern else self.can_resume(revision)

    def timed_out(self, age: float) -> bool:
        """Whether leaving a request of this age looks like a deadline, and not like a user's wish."""
        return any(abs(age - each) <= _slack(each) for each in (*self.default_deadlines, self.deadline) if each)

    @property
    def may_be_gone_after(self) -> float | None:
        """The age from which an open stream no longer shows that its caller still waits."""
        return min(each - _slack(each) for each in self.default_deadlines) if self.gives_up_silently else None

    def safe_age(self, age: float) -> float:
        """The request's age at which to send a result that is ready at `age`, or 0 to send it at once.

        A result sent around one of the client's deadlines could cross its hang-up. Just past a silent deadline nobody
        may be reading, and the client's retry would run again if the result counted as delivered.
        """
        for each in self.default_deadlines:
            early, late = (_slack(each), each * _LATE_SHARE) if self.gives_up_silently else (_CROSSING_SECONDS,) * 2
            if each - early <= age < each + late:
                return each + late
        return 0


def _slack(deadline: float) -> float:
    """How far from a deadline a timeout may seem to be: the client's clock started first, and its cancel takes time."""
    return min(0.1 * deadline, 2)


class Row(NamedTuple):
    client: Client
    name: str = "*"
    """A shell pattern, in lower case, for `clientInfo.name`."""
    agent: str = "*"
    """The same kind of pattern, for `User-Agent`."""
    revision: str = "*"


_PYTHON_1 = Client(resumes=True, default_deadlines=(5, 30, 300), gives_up_silently=True, redirects=20)
_PYTHON_2 = Client(resumes=True, default_deadlines=(5, 30, 300), redirects=20, rounds=10, largest_event=MIB)
_ADK = replace(_PYTHON_2, default_deadlines=(300,), rounds=0, resend_code=32600)
_AI_SDK = Client(resumes=False, redirects=0, rounds=10)
_JAVA = Client(resumes=False, default_deadlines=(20, 300), gives_up_silently=True, redirects=0, takes_retry_field=False)

# The first row that matches counts.
TABLE = (
    # Python mcp 1.23 to 1.x: OpenAI Agents gives up at 5 s, CrewAI at 30 s, and ADK 2.7 at 300 s.
    Row(_PYTHON_1, name="mcp", agent="python-httpx/*", revision="2025-11-25"),
    # Later ADKs name themselves, but not their SDK. A legacy one may be on mcp 1.x, which gives up silently, or on 2.x,
    # which refuses large events, so it is taken to do both.
    Row(_ADK, name="google-adk", revision=MODERN.name),
    Row(replace(_ADK, gives_up_silently=True), name="google-adk"),
    Row(Client(redirects=20), agent="python-httpx/*"),
    Row(_PYTHON_2, agent="python-httpx2/*"),
    # Early releases of the AI SDK's version 1 follow redirects, but later ones look the same and do not.
    Row(_AI_SDK, name="ai-sdk-mcp-client"),
    Row(_AI_SDK, agent="*ai-sdk/*"),
    # mcp-remote is a bridge with no deadline of its own, and the client behind it is unknown.
    Row(Client(redirects=20, forgets_event_id=True), name="* (via mcp-remote *"),
    Row(Client(default_deadlines=(60,), redirects=20), agent="node", revision="2025-06-18"),
    Row(Client(default_deadlines=(60,), rounds=10, forgets_event_id=True), agent="node"),
    Row(Client(resumes=False, default_deadlines=(300,), redirects=10), name="codex-mcp-client"),
    # The Java SDK gives up at 20 s. ADK for Java looks the same, gives up at 300 s, and retries on a new session.
    Row(_JAVA, agent="java-http-client/*"),
    # The Go SDK continues rounds, but mcp-go looks the same and does not, so neither is sent one.
    Row(Client(redirects=9), agent="go-http-client/*"),
    Row(Client()),
)


def identify(name: str, agent: str, revision: Revision, own_rows: Mapping[str, ClientSettings]) -> Client:
    """Look a client up in the table. The first of the operator's `own_rows` that matches overrides what it states."""
    name, agent = name.lower(), agent.lower()
    client = next(
        row.client
        for row in TABLE
        if fnmatchcase(name, row.name) and fnmatchcase(agent, row.agent) and fnmatchcase(revision.name, row.revision)
    )
    if client.resumes and not revision.resumes:
        client = replace(client, resumes=None)
    for own in own_rows.values():
        if any(fnmatchcase(each, pattern.lower()) for pattern in own.match for each in (name, agent)):
            resumes = client.resumes if own.resumes is None else own.resumes
            return replace(client, resumes=resumes, deadline=own.deadline_seconds)
    return client
