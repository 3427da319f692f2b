"""What each kind of client can do. A revision does not say, and this is the only place that names one."""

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
    """It is stored with each ticket, so that every replica treats the request alike."""

    resumes: bool | None = None
    """None if only its revision says so."""
    default_deadlines: tuple[float, ...] = ()
    """When it gives up unless its user chose otherwise. Several frameworks may look the same on the wire."""
    gives_up_silently: bool = False
    deadline: float | None = None
    """The operator's word on when it gives up."""
    redirects: int = 5
    rounds: int = 0
    """How often it continues after an `input_required` result."""
    largest_event: int | None = None
    resend_code: int | None = None
    """On an error with this code it replaces its session, and sends the call again."""
    takes_retry_field: bool = True
    forgets_event_id: bool = False
    """After it renews a token, it resumes without `Last-Event-ID`."""

    def can_resume(self, revision: Revision) -> bool:
        return revision.resumes if self.resumes is None else self.resumes

    def timed_out(self, age: float) -> bool:
        """Whether leaving a request of this age looks like a deadline, and not like a user's wish."""
        return any(abs(age - each) <= _slack(each) for each in (*self.default_deadlines, self.deadline) if each)

    @property
    def may_be_gone_after(self) -> float | None:
        """The age from which an open stream no longer shows that its caller still waits."""
        return min(each - _slack(each) for each in self.default_deadlines) if self.gives_up_silently else None

    def safe_age(self, age: float) -> float:
        """When a result that is ready at this age may be sent.

        Around a deadline it could cross the client's hang-up. Just past a silent one, a retry may be on its way.
        """
        for each in self.default_deadlines:
            early, late = (_slack(each), each * _LATE_SHARE) if self.gives_up_silently else (_CROSSING_SECONDS,) * 2
            if each - early <= age < each + late:
                return each + late
        return 0


def _slack(deadline: float) -> float:
    """The client's clock started before ours, and its word takes time to arrive."""
    return min(0.1 * deadline, 2)


class Row(NamedTuple):
    client: Client
    name: str = "*"
    """Like `agent`, a shell pattern in lower case: for `clientInfo.name` and `User-Agent`."""
    agent: str = "*"
    revision: str = "*"


_PYTHON_1 = Client(resumes=True, default_deadlines=(5, 30, 300), gives_up_silently=True, redirects=20)
_PYTHON_2 = Client(resumes=True, default_deadlines=(5, 30, 300), redirects=20, rounds=10, largest_event=MIB)
_ADK = replace(_PYTHON_2, default_deadlines=(300,), rounds=0, resend_code=32600)
_AI_SDK = Client(resumes=False, redirects=0, rounds=10)
_JAVA = Client(resumes=False, default_deadlines=(20,), gives_up_silently=True, redirects=0, takes_retry_field=False)

# The first row that matches counts.
TABLE = (
    # Python mcp 1.23 to 1.x: OpenAI Agents gives up at 5 s, CrewAI at 30 s, and ADK 2.7 at 300 s.
    Row(_PYTHON_1, name="mcp", agent="python-httpx/*", revision="2025-11-25"),
    # Later ADKs look the same on mcp 1.x, which gives up silently, as on 2.x, which refuses large events.
    Row(_ADK, name="google-adk", revision=MODERN.name),
    Row(replace(_ADK, gives_up_silently=True), name="google-adk"),
    Row(Client(redirects=20), agent="python-httpx/*"),
    Row(_PYTHON_2, agent="python-httpx2/*"),
    # Early releases of version 1 follow redirects, but later ones look the same and do not.
    Row(_AI_SDK, name="ai-sdk-mcp-client"),
    Row(_AI_SDK, agent="*ai-sdk/*"),
    # The deadline is that of whichever client is behind the bridge.
    Row(Client(redirects=20, forgets_event_id=True), name="* (via mcp-remote *"),
    Row(Client(default_deadlines=(60,), redirects=20), agent="node", revision="2025-06-18"),
    Row(Client(default_deadlines=(60,), rounds=10, forgets_event_id=True), agent="node"),
    Row(Client(resumes=False, default_deadlines=(300,), redirects=10), name="codex-mcp-client"),
    Row(_JAVA, agent="java-http-client/*"),
    # The Go SDK and mcp-go look the same, and mcp-go continues no round.
    Row(Client(redirects=9), agent="go-http-client/*"),
    Row(Client()),
)


def identify(name: str, agent: str, revision: Revision, own_rows: Mapping[str, ClientSettings]) -> Client:
    """The table's row, with whatever the operator's first matching row says instead."""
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
