"""What the `check` command finds out about one subject, such as the store or an upstream, and how it is printed."""

from enum import StrEnum
from typing import NamedTuple

from mcp_task_proxy.logs import printable

_LONGEST_LINE = 4000


class Verdict(StrEnum):
    OK = "ok"
    NOTE = "note"
    """The thing that was checked may well work, but not as the operator probably expects."""
    FAILED = "FAILED"


class Finding(NamedTuple):
    verdict: Verdict
    lines: list[str]


def report(subject: str, finding: Finding) -> None:
    print(f"{finding.verdict:8}{printable(subject)}", flush=True)
    for line in finding.lines:
        print(f"{'':8}{printable(line[:_LONGEST_LINE])}", flush=True)
