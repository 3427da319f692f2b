"""How real clients behave, written apart from the proxy's own table so that the two cannot share a mistake."""

from enum import Enum, auto
from math import inf
from typing import NamedTuple

from tests.support.protocol import MODERN as _MODERN

MIB = 1024 * 1024


class AtDeadline(Enum):
    KEEPS_READING = auto()
    HANGS_UP = auto()
    SAYS_TIMED_OUT = auto()
    SAYS_CANCELLED = auto()


class Kind(NamedTuple):
    name: str
    user_agent: str
    revision: str
    resumes: bool = True
    deadline: float = inf
    at_deadline: AtDeadline | None = None
    rounds: int = 10
    """How many `input_required` results it continues from."""
    redirects: int = 20
    largest_event: float = inf
    takes_questions: bool = True
    renews_session: bool = False
    """Whether it opens a new session to try again."""

    @property
    def is_modern(self):
        return self.revision == _MODERN


# The proxy knows these by their revision alone.
RESUMING = Kind("resuming", "", "2025-11-25")
OLD = Kind("old", "", "2025-06-18", resumes=False)
MODERN = Kind("modern", "", _MODERN)

PYTHON_1_16 = Kind("mcp", "python-httpx/0.28.1", "2025-06-18", resumes=False)
_PYTHON_1_30 = Kind("mcp", "python-httpx/0.28.1", "2025-11-25", at_deadline=AtDeadline.KEEPS_READING)
OPENAI_AGENTS = _PYTHON_1_30._replace(deadline=5)
CREWAI = _PYTHON_1_30._replace(deadline=30, renews_session=True)
ADK_2_7 = _PYTHON_1_30._replace(deadline=300)

_PYTHON_2 = Kind("mcp", "python-httpx2/2.18.2", "2025-11-25", deadline=5, largest_event=MIB)
PYTHON_2 = _PYTHON_2._replace(at_deadline=AtDeadline.SAYS_TIMED_OUT)
PYTHON_2_MODERN = _PYTHON_2._replace(revision=_MODERN, at_deadline=AtDeadline.HANGS_UP)
ADK_2_17 = PYTHON_2._replace(name="google-adk", deadline=300, rounds=0, renews_session=True)

TYPESCRIPT = Kind("agent", "node", "2025-11-25", deadline=60, at_deadline=AtDeadline.SAYS_TIMED_OUT, redirects=5)
AI_SDK_1 = Kind("ai-sdk-mcp-client", "ai-sdk/1.0.47", "2025-11-25", resumes=False, redirects=0)
AI_SDK_2 = Kind("ai-sdk-mcp-client", "ai-sdk/2.0.0", _MODERN, resumes=False, redirects=0)
CODEX = Kind("codex-mcp-client", "codex/0.177", "2025-06-18", False, 300, AtDeadline.SAYS_CANCELLED, redirects=10)
JAVA = Kind(
    "Java SDK MCP Client", "Java-http-client/21", "2025-11-25", False, 20, AtDeadline.KEEPS_READING, redirects=0
)

UNKNOWN = (RESUMING, OLD, MODERN)
KNOWN = (
    *(PYTHON_1_16, OPENAI_AGENTS, CREWAI, ADK_2_7, PYTHON_2, PYTHON_2_MODERN, ADK_2_17),
    *(TYPESCRIPT, AI_SDK_1, AI_SDK_2, CODEX, JAVA),
)
