"""The client table: what each kind of client can do, beyond what its protocol revision says.

No other module knows clients by name.
"""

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
    """What a client can do. It is stored with each request, so that every replica treats the request alike."""

    resumes: bool | None = None
    """Whether the client resumes a stream that ends early. If None, that is assumed from its protocol revision."""
    default_deadlines: tuple[float, ...] = ()
    """The client's default timeouts for a call, in seconds.

    There is more than one if the proxy cannot tell apart several frameworks, each with its own timeout.
    """
    gives_up_silently: bool = False
    """At its timeout the client neither cancels nor hangs up, so it seems to be waiting still."""
    deadline: float | None = None
    """The client's timeout for a call, in seconds, if the operator's settings state one."""
    redirects: int = 5
    """How many redirects the client follows for one request."""
    rounds: int = 0
    """How many `input_required` results the client will answer with a new request, in one call."""
    largest_event: int | None = None
    """The size in bytes of the largest SSE event that the client accepts, if it has a limit."""
    resend_code: int | None = None
    """The JSON-RPC error code, if any, on which the client opens a new session and sends the call again."""
    takes_retry_field: bool = True
    forgets_event_id: bool = False
    """After renewing its token, the client resumes a stream without sending `Last-Event-ID`."""

    def can_resume(self, revision: Revision) -> bool:
        return revision.resumes if self.resumes is None else self.resumes

    def surely_resumes(self, revision: Revision) -> bool:
        """Whether the client can be relied on to resume a stream.

        A client of the modern MCP revision is relied on only if it is known to resume, that is, if `resumes` is True.
        """
        return bool(self.resumes) if revision.modern else self.can_resume(revision)

    def timed_out(self, age: float) -> bool:
        """Whether a client that leaves `age` seconds after its request has probably timed out, and not cancelled."""
        return any(abs(age - each) <= _slack(each) for each in (*self.default_deadlines, self.deadline) if each)

    @property
    def may_be_gone_after(self) -> float | None:
        """The request's age from which the client may have timed out while leaving its stream open.

        This is None for a client that cancels or hangs up when it times out.
        """
        return min(each - _slack(each) for each in self.default_deadlines) if self.gives_up_silently else None

    def safe_age(self, age: float) -> float:
        """The request's age at which to send a result that is ready at `age`, or 0 to send it at once.

        A result sent close to one of the client's deadlines may arrive just after the client has given up. The
        result would count as delivered, so the client's retry would run the tool again. The result is therefore delayed
        until that deadline is well past, and for longer if the client gives up without hanging up.
        """
        for each in self.default_deadlines:
            early, late = (_slack(each), each * _LATE_SHARE) if self.gives_up_silently else (_CROSSING_SECONDS,) * 2
            if each - early <= age < each + late:
                return each + late
        return 0


def _slack(deadline: float) -> float:
    """By how many seconds a client's timeout may differ from its `deadline`, as the proxy measures it.

    The client's clock started before the proxy's, and its cancel takes time to arrive.
    """
    return min(0.1 * deadline, 2)


class Row(NamedTuple):
    client: Client
    name: str = "*"
    """A shell pattern, in lower case, for `clientInfo.name`."""
    agent: str = "*"
    """A shell pattern, in lower case, for `User-Agent`."""
    revision: str = "*"


_PYTHON_1 = Client(resumes=True, default_deadlines=(5, 30, 300), gives_up_silently=True, redirects=20)
_PYTHON_2 = Client(resumes=True, default_deadlines=(5, 30, 300), redirects=20, rounds=10, largest_event=MIB)
_ADK = replace(_PYTHON_2, default_deadlines=(300,), rounds=0, resend_code=32600)
_AI_SDK = Client(resumes=False, redirects=0, rounds=10)
_JAVA = Client(resumes=False, default_deadlines=(20, 300), gives_up_silently=True, redirects=0, takes_retry_field=False)

# The first row that matches counts.
TABLE = (
    # This row matches Python's mcp 1.x from 1.23 on. Of the frameworks that use it, OpenAI Agents gives up at 5 s,
    # CrewAI at 30 s and ADK 2.7 at 300 s.
    Row(_PYTHON_1, name="mcp", agent="python-httpx/*", revision="2025-11-25"),
    # ADK releases after 2.7 give their own name, but not their MCP SDK's version. One that speaks a legacy revision may
    # use mcp 1.x, which gives up silently, or 2.x, which refuses large events, so it is assumed to do both.
    Row(_ADK, name="google-adk", revision=MODERN.name),
    Row(replace(_ADK, gives_up_silently=True), name="google-adk"),
    Row(Client(redirects=20), agent="python-httpx/*"),
    Row(_PYTHON_2, agent="python-httpx2/*"),
    # Only early 1.x releases of Vercel's AI SDK follow redirects. The proxy cannot tell those from later releases, so
    # it redirects none.
    Row(_AI_SDK, name="ai-sdk-mcp-client"),
    Row(_AI_SDK, agent="*ai-sdk/*"),
    # mcp-remote is a bridge with no deadline of its own, and the client behind it is unknown.
    Row(Client(redirects=20, forgets_event_id=True), name="* (via mcp-remote *"),
    Row(Client(default_deadlines=(60,), redirects=20), agent="node", revision="2025-06-18"),
    Row(Client(default_deadlines=(60,), rounds=10, forgets_event_id=True), agent="node"),
    Row(Client(resumes=False, default_deadlines=(300,), redirects=10), name="codex-mcp-client"),
    # The Java SDK gives up at 20 s. ADK for Java looks the same, gives up at 300 s, and retries on a new session.
    Row(_JAVA, agent="java-http-client/*"),
    # The Go SDK continues after an `input_required` result, but mcp-go has the same User-Agent and does not. So
    # `rounds` stays 0 for both.
    Row(Client(redirects=9), agent="go-http-client/*"),
    Row(Client()),
)


def identify(name: str, agent: str, revision: Revision, own_rows: Mapping[str, ClientSettings]) -> Client:
    """Look a client up in `TABLE`, and override its traits with the first of the configured `own_rows` that matches."""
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
