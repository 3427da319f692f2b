"""The exceptions that several packages of the proxy share. Each message is one line that a user can act on."""

from msgspec import Raw

from mcp_task_proxy.spec import INVALID_REQUEST


class StartupError(Exception):
    """The program cannot start: a wrong setting, an unusable store, a taken port."""


class StoreUnavailable(Exception):
    """The store cannot answer now. This never means that an entry is absent."""


class UpgradeBlocked(StoreUnavailable):
    """The store has an older format, and cannot be upgraded while an older release is running on it."""


class Refused(Exception):
    """A request is turned down before anything is sent upstream."""


class Forbidden(Refused):
    """A refusal that is final: repeating the request would not help."""


class Malformed(Exception):
    """A message breaks JSON or JSON-RPC."""

    def __init__(self, problem: str, code: int = INVALID_REQUEST, request_id: Raw | None = None) -> None:
        super().__init__(problem)
        self.code = code
        self.request_id = request_id
        """The message's id, if that could be read, so that the error response can carry it."""


class OverLimit(Malformed):
    """A message is too large or too deep."""


class TooManyRounds(Exception):
    """The upstream has asked for input more often than `limits.INPUT_ROUNDS`, without starting the tool."""


class Undecided(Exception):
    """A stored call or its result cannot be looked up just now, so the client should try again."""
