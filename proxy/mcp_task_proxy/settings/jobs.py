"""The settings of a job: a server's start, status and result tools, which the proxy shows to clients as one tool."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Annotated, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, PlainValidator, model_validator

from mcp_task_proxy.settings.values import ArgumentName, Patterns, Word, fold

Selector: TypeAlias = tuple[str, ...] | re.Pattern[str]
"""Says where to find a value in a tool's result.

It is either a path of names into the JSON, or a regular expression whose one group captures the value from the text.
"""


def _selector(value: object) -> Selector:
    match value:
        case str() if all(map(_is_name, names := [name.strip() for name in value.split(".")])):
            return tuple(names)
        case {"pattern": str(source), **others} if not others:
            if "\b" in source:
                raise ValueError("its pattern should be in single quotes, since in double quotes \\b is a backspace")
            try:
                pattern = re.compile(source, re.MULTILINE)
            except re.error as error:
                raise ValueError(f"its pattern is not a regular expression: {error}") from None
            if pattern.groups != 1:
                raise ValueError(f"its pattern should have one group in parentheses, not {pattern.groups}")
            return pattern
    raise ValueError("""should be a path such as "job.id" or "jobs.0.id", or { pattern = '…' } with one group""")


def _is_name(name: str) -> bool:
    """Whether `name` can be one step of a dotted path.

    The special characters of JSONPath and regular expressions are refused, since such a path would silently never
    match.
    """
    return name.isprintable() and name != "$" and bool(re.fullmatch(r"""[^\[\]{}()*\\"']+""", name))


_CheckedSelector = Annotated[Selector, PlainValidator(_selector)]


class JobSettings(BaseModel, frozen=True):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    start: Word
    status: Word
    result: Word | None = None
    cancel: Word | None = None
    id: _CheckedSelector
    id_argument: ArgumentName | None = None
    state: _CheckedSelector
    succeeded: Patterns
    failed: Patterns
    message: _CheckedSelector | None = None
    description: str | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.id_parameter:
            raise ValueError("needs id_argument, since id is a pattern: name the argument that takes the job's id")
        if fold(self.start) in map(fold, self.follow_up_tools.values()):
            raise ValueError("start should be a tool of its own, since it is called only once")
        if self.cancel and self.cancel in (self.status, self.result):
            raise ValueError("cancel should be a tool of its own, or reading the job would stop it")
        for state in self.failed:
            if _matches(state, self.succeeded):
                raise ValueError(f"the state {state} is both in failed and in succeeded")
        return self

    @property
    def id_parameter(self) -> str:
        """The name of the argument in which the job's status tool takes its id."""
        return self.id_argument or (self.id[-1] if isinstance(self.id, tuple) else "")

    def id_parameter_of(self, tool: str, required: Sequence[str]) -> str:
        """Return the name of the argument in which `tool` takes the job's id. `required` are its required arguments.

        That is normally the name that the status tool uses. But if the result tool requires just one argument, that one
        is taken to be the id. No such guess is made for the cancel tool, where a wrong one could stop other work.
        """
        has_own_name = tool == self.result != self.status and len(required) == 1
        return required[0] if has_own_name else self.id_parameter

    @property
    def follow_up_tools(self) -> dict[str, str]:
        """The names of the job's status, result and cancel tools, keyed by those roles. Unset ones are left out."""
        tools = {"status": self.status, "result": self.result, "cancel": self.cancel}
        return {role: tool for role, tool in tools.items() if tool}

    def has_succeeded(self, state: str) -> bool:
        return _matches(state, self.succeeded)

    def has_ended(self, state: str) -> bool:
        return _matches(state, self.succeeded + self.failed)


def _matches(state: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(state.casefold(), pattern.casefold()) for pattern in patterns)
