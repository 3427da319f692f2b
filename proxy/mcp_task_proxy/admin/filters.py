"""The filters and search terms with which an operator narrows a list of calls."""

import re
from collections.abc import Iterable, Iterator

import msgspec

from mcp_task_proxy.admin.summary import Summary, value_text
from mcp_task_proxy.admin.wording import headline
from mcp_task_proxy.wire.values import items

_TERM = re.compile(r'(?:"[^"]*"|\S)+')


class Filter(msgspec.Struct, frozen=True):
    """Criteria for listing calls. A call matches if it meets every field that is not empty."""

    state: str = ""
    upstream: str = ""
    caller: str = ""
    arguments: tuple[str, ...] = ()
    """Required argument values, each written as `name=value`."""
    terms: tuple[str, ...] = ()
    """What was typed into a search box, as `search_terms` splits it."""

    def __bool__(self) -> bool:
        return any(msgspec.structs.astuple(self))

    def matches(self, call: Summary) -> bool:
        return (
            (not self.state or self.state in call.states)
            and self.upstream in ("", call.upstream)
            and self.caller in ("", call.caller)
            and all(each.casefold() in _arguments(call) for each in self.arguments)
            and (not self.terms or has_terms(self.terms, _arguments(call), _words(call)))
        )


def search_terms(search: str) -> tuple[str, ...]:
    """Split a search into lower-case terms at spaces, except between double quotes."""
    return tuple(filter(None, (term.replace('"', "") for term in _TERM.findall(search.casefold()))))


def has_terms(terms: Iterable[str], arguments: Iterable[str], words: Iterable[str]) -> bool:
    """Whether every search term is found among the `arguments` or the `words`.

    A term of the form `name=value` must equal a whole argument or word. Any other term may be a part of one.
    """
    prose = "\n".join(words).casefold()
    arguments = list(arguments)

    def has(term: str) -> bool:
        name, _, value = term.partition("=")
        if name and value:
            return term in arguments or term in (word.strip(".,;:()") for word in prose.split())
        return term in prose or any(term in each for each in arguments)

    return all(map(has, terms))


def _arguments(call: Summary) -> Iterator[str]:
    """Each of the call's stored arguments as lower-case `name=value`. A list also gives one such text for each item."""
    for name, value in call.arguments.items():
        for each in (value, *items(value)):
            yield f"{name}={value_text(each)}".casefold().replace('"', "")


def _words(call: Summary) -> Iterator[str]:
    yield from (call.call_id, call.task_id, call.tool, call.upstream or call.upstream_url, call.caller, call.client)
    yield from (*call.states, call.label.replace("_", " "), headline(call))
