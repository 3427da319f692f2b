"""What each client is put through, and what must come of it."""

from dataclasses import dataclass, field, replace
from signal import SIGKILL, SIGTERM, Signals

from tests.support.real_clients import REAL_CLIENTS

from .servers import SERVERS

MB = 1_000_000
WRITE_TIMEOUT = 3
ALL = tuple(REAL_CLIENTS)
ADKS = ("adk-2.7", "adk-2.17-mcp-1", "adk-2.17", "adk-2.17-modern")
CANNOT_RESUME = ("mcp-1.16", "typescript-1.23", "ai-sdk-1", "ai-sdk-2", "java", "mcp-go", "codex")
ON_MCP_1 = ("adk-2.7", "adk-2.17-mcp-1", "mcp-1.16", "mcp-1.30", "openai-agents-mcp-1", "crewai", "crewai-url")
SEND_NO_CANCEL = (*ON_MCP_1, "ai-sdk-1", "java")
STOP_AT_5_SECONDS = ("openai-agents-mcp-1", "openai-agents")


def without(*groups):
    return tuple(name for name in ALL if not any(name in group for group in groups))


@dataclass(frozen=True)
class Scenario:
    name: str
    title: str
    clients: tuple[str, ...] = ALL
    # The operation.
    server: str = "fastmcp-4"
    tool: str = "flash"
    seconds: float = 7
    size: int = 0
    guarded: bool = False  # The server demands a short-lived JWT.
    # The way there.
    gateway: str = "caddy"
    write_timeout: float | None = None
    told: tuple[str, ...] = CANNOT_RESUME  # For these clients, `max_stream_seconds` is set to the write timeout.
    settings: dict = field(default_factory=dict)
    kill: Signals | None = None  # The proxy gets this signal in mid-operation, and is started again.
    cancel: bool = False  # The caller cancels in mid-operation.
    caller: dict = field(default_factory=dict)  # Fields of `Job`.
    # What must come of it.
    operations: tuple[str, ...] = ("finished",)
    results: int = 1
    in_one_call: tuple[str, ...] = ()  # These clients' callers must never need to call again.

    @property
    def slow(self):
        return self.seconds > 60

    def settings_for(self, client):
        told = self.write_timeout and client in self.told
        return self.settings | ({"max_stream_seconds": self.write_timeout} if told else {})


RESUMING = without(CANNOT_RESUME, STOP_AT_5_SECONDS)

DELIVERY = (
    Scenario("task", "7 s task", in_one_call=without(STOP_AT_5_SECONDS)),
    Scenario("caddy", "Caddy, 3 s", write_timeout=WRITE_TIMEOUT, in_one_call=RESUMING),
    Scenario("envoy", "Envoy, 3 s", gateway="envoy", write_timeout=WRITE_TIMEOUT, in_one_call=RESUMING),
    Scenario(
        "redirect",
        '`hold = "redirect"`',
        write_timeout=WRITE_TIMEOUT,
        told=ALL,
        settings={"hold": "redirect"},
        in_one_call=without(STOP_AT_5_SECONDS, ["ai-sdk-1", "java"]),
    ),
    # Legacy mcp 2.x refuses a large event, and only its caller can bring it back for plain JSON.
    Scenario("large", "3 MB result", seconds=3, size=3 * MB, in_one_call=without(STOP_AT_5_SECONDS, ["mcp-2"])),
)

TWICE = {"operations": ("finished", "finished"), "results": 2}
CONTROLS = (
    Scenario("repeat", "A repeat after the result", seconds=2.5, caller={"in_a_row": 2}, **TWICE),
    Scenario("twins", "Two at once", seconds=2.5, caller={"at_once": 2}, **TWICE),
    Scenario(
        "cancel",
        "The user cancels",
        without(SEND_NO_CANCEL),
        seconds=55,
        cancel=True,
        operations=("cancelled",),
        results=0,
    ),
)


def on_server(name):
    clients = ("adk-2.7", "adk-2.17", "adk-2.17-modern", "typescript")
    base = Scenario("", "", clients, server=name, write_timeout=WRITE_TIMEOUT, in_one_call=clients)
    title = SERVERS[name].title
    return (
        replace(base, name=f"{name}-task", title=f"{title}: required task", clients=(*clients, "mcp-1.16")),
        replace(base, name=f"{name}-plain", title=f"{title}: no task", clients=(*clients, "mcp-1.16"), tool="burn_in"),
        replace(
            base, name=f"{name}-kill", title=f"{title}: task, `kill -9`", seconds=20, write_timeout=15, kill=SIGKILL
        ),
    )


def on_adapted_server(name, title, tool="flash"):
    clients = ("adk-2.7", "adk-2.17", "adk-2.17-modern", "typescript")
    base = Scenario(name, title, clients, server=name, tool=tool, write_timeout=WRITE_TIMEOUT, in_one_call=clients)
    longer = replace(base, seconds=20, write_timeout=15)
    return (
        base,
        replace(longer, name=f"{name}-kill", title=f"{title}, `kill -9`", kill=SIGKILL),
        replace(longer, name=f"{name}-sigterm", title=f"{title}, SIGTERM", kill=SIGTERM),
    )


ON_EACH_SERVER = (
    *(scenario for name in SERVERS for scenario in on_server(name)),
    *on_adapted_server("meshtastic", "meshtastic-mcp 0.1 through `adapt`: a job"),
    *on_adapted_server("stdio", "`mcp` 1.30 through `adapt`: a tool that blocks"),
    *on_adapted_server("everything", "server-everything through `adapt`", "trigger-long-running-operation"),
    *on_adapted_server("peykan", "Peykan 0.2, a CAN bus server, through `adapt`", "request_j1939_pgn"),
)

HANDED_OFF = {"guarded": True, "seconds": 10, "settings": {"client_deadline_seconds": 4}}
# A long polling hint would hide the moment at which a task ends, so those near a deadline use `reflash`.
EDGES = (
    Scenario(
        "deadline-5", "12 s task, five tries", STOP_AT_5_SECONDS, tool="reflash", seconds=12, caller={"attempts": 5}
    ),
    Scenario(
        "hang-up-5",
        "40 s task, with 33 s before each retry",
        ("openai-agents",),
        seconds=40,
        caller={"pause": 33},
    ),
    Scenario("deadline-20", "20.1 s task", ("java",), tool="reflash", seconds=20.1),
    Scenario("deadline-30", "30.1 s task", ("crewai",), tool="reflash", seconds=30.1, in_one_call=("crewai",)),
    Scenario("deadline-60-url", "60.1 s task", ("crewai-url",), tool="reflash", seconds=60.1),
    Scenario(
        "deadline-60",
        "100 s task, and a retry 35 s after the 60 s deadline",
        ("typescript", "typescript-2.6-modern"),
        seconds=100,
        caller={"pause": 35},
    ),
    Scenario(
        "deadline-300",
        "301 s task, and a retry 12 s later",
        (*ADKS, "codex"),
        tool="reflash",
        seconds=301,
        caller={"pause": 12},
    ),
    Scenario(
        "full-scale",
        "320 s task and a 5 MB result, behind Caddy's 30 s",
        ADKS,
        seconds=320,
        size=5 * MB,
        write_timeout=30,
    ),
    Scenario(
        "repeat-at-deadline",
        "A repeat after a result that was ready at another client's deadline",
        ("mcp-1.30",),
        tool="reflash",
        seconds=5.1,
        caller={"in_a_row": 2},
        **TWICE,
    ),
    Scenario(
        "untold-cut",
        "4 s task behind Caddy's 3 s, with nothing set, and the caller's own 15 s deadline",
        ("mcp-1.16", "typescript-1.23"),
        seconds=4,
        write_timeout=WRITE_TIMEOUT,
        told=(),
        caller={"attempts": 3, "timeout": 15},
    ),
    Scenario(
        "sent-away",
        "7 s tool with no task, behind Caddy's 3 s",
        ("ai-sdk-2", "mcp-go"),
        tool="burn_in",
        write_timeout=WRITE_TIMEOUT,
    ),
    Scenario("new-token", "`header_provider` has a new JWT for each call after a hand-off", ADKS, **HANDED_OFF),
    Scenario(
        "new-subject",
        "The same, but the JWT is another subject's",
        ADKS,
        caller={"attempts": 2, "subjects": ("alice", "bob")},
        operations=("finished", "finished"),
        results=0,
        **HANDED_OFF,
    ),
    Scenario(
        "oauth",
        "OAuth, and an 8 s token that expires in a 15 s task",
        ("typescript",),
        seconds=15,
        guarded=True,
        in_one_call=("typescript",),
    ),
)

SCENARIOS = {scenario.name: scenario for scenario in (*DELIVERY, *CONTROLS, *ON_EACH_SERVER, *EDGES)}
