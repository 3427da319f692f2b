"""Log lines: one event each, for a terminal or as JSON."""

import json
import logging
import re
from datetime import UTC, datetime
from math import inf
from time import monotonic

_logger = logging.getLogger("mcp_task_proxy")
_LONGEST_VALUE = 500
_UNUSUAL = re.compile("[^ -~]")

is_logged = _logger.isEnabledFor


def log(level: int, event: str, *, exc_info: bool = False, **fields: object) -> None:
    """Log one line. `event` must be a fixed text; anything from a client or an upstream goes in `fields`."""
    if is_logged(level):
        known = {name: _clipped(value) for name, value in fields.items() if value is not None and value != ""}
        _logger.log(level, _Line(event, known), exc_info=exc_info)


class ThrottledLog:
    """Like `log`, but writes at most `lines` in each period of `seconds`, for events that a client can repeat at will.

    The next line that is written counts the dropped ones in its field `suppressed`.
    """

    def __init__(self, lines: int = 5, seconds: float = 60) -> None:
        self._lines = lines
        self._seconds = seconds
        self._window_ends = -inf
        self._written = self._suppressed = 0

    def __call__(self, level: int, event: str, **fields: object) -> None:
        if (now := monotonic()) >= self._window_ends:
            self._window_ends, self._written = now + self._seconds, 0
        if self._written == self._lines:
            self._suppressed += 1
            return
        log(level, event, exc_info=False, **fields, suppressed=self._suppressed or None)
        self._written += 1
        self._suppressed = 0


def _clipped(value: object) -> object:
    return value if isinstance(value, int | float) else str(value)[:_LONGEST_VALUE]


def printable(words: str) -> str:
    """Escape whatever could move a terminal's cursor or start a new line."""
    if words.isprintable():
        return words
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in words)


def printable_json(document: str) -> str:
    """Escape the unprintable characters in one line of JSON, in a way that leaves its value unchanged."""
    return _UNUSUAL.sub(lambda found: found[0] if found[0].isprintable() else json.dumps(found[0])[1:-1], document)


class _Line:
    """A log message with fields. Its `str` includes them, so an embedding program's own log handlers show them too."""

    def __init__(self, event: str, fields: dict[str, object]) -> None:
        self.event = event
        self.fields = fields

    def __str__(self) -> str:
        return printable(" ".join([self.event, *(f"{name}={_quoted(each)}" for name, each in self.fields.items())]))


def _quoted(value: object) -> str:
    shown = str(value)
    return json.dumps(shown, ensure_ascii=False) if " " in shown or '"' in shown else shown


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = record.msg if isinstance(record.msg, _Line) else _Line(record.getMessage(), {})
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        failure = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(
            {"time": time, "level": record.levelname.lower(), "event": line.event} | line.fields | failure
        )


def configure(level: str, log_format: str) -> None:
    """Send the proxy's log, and other libraries' warnings, to standard error."""
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s %(levelname)-7s %(message)s")
    handler.setFormatter(_JsonFormatter() if log_format == "json" else plain)
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    _logger.setLevel(level.upper())
