"""Works out from a request's arguments which boards it locks, and which upstreams share those boards."""

import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Context, Decimal
from itertools import islice, permutations, product
from math import prod
from typing import NamedTuple, TypeAlias
from unicodedata import normalize

from mcp_task_proxy.core.record import Board, Call
from mcp_task_proxy.digests import digest
from mcp_task_proxy.errors import Forbidden
from mcp_task_proxy.settings import Policy, Route
from mcp_task_proxy.translate.defaults import NO_DEFAULTS, Defaults
from mcp_task_proxy.wire.values import Json, canonical, each_item, fingerprint, is_array, is_null, member, size, text

MOST_BOARDS = 256
"""The most boards that one call may lock. Each is stored with the call, and looked up whenever the call changes."""

_LONGEST_VALUE = 256
_DECIMAL = re.compile(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]{1,3})?")
_HEXADECIMAL = re.compile(r"0x[0-9a-f]+")
_LEADING_ZEROS = re.compile(r"(?<![0-9])0+(?=[0-9])")
_EXACT = Context(prec=2 * _LONGEST_VALUE)
# An older release stored a lock as one digest of its argument values, in an order that is not known here. To find such
# a lock, up to this many orders are tried, which is every order of five values.
_MOST_ORDERS = 120


Values: TypeAlias = tuple[str, ...]
"""The argument values that identify one board. With `lock = ["rack", "slot"]`, they may be ("A", "3")."""


class Named(NamedTuple):
    """The boards that a request's arguments name."""

    each: tuple[Values, ...] = ()
    may_show: bool = False

    def for_record(self) -> tuple[Board, ...]:
        boards = (Board(key_of(values), values if self.may_show else ()) for values in self.each)
        return tuple({board.key: board for board in boards}.values())


def named_by(arguments: Json, defaults: Defaults, policy: Policy) -> Named:
    """Return the boards to lock: one for each combination of values of the arguments in `policy.lock`."""
    found = {path: list(islice(_values_at(path, arguments, defaults), MOST_BOARDS + 1)) for path in policy.lock}
    choices = {path: values for path, values in found.items() if values}
    if not choices:
        return Named((policy.lock_value,) if policy.lock_value else (), may_show=True)
    if prod(map(len, choices.values())) > MOST_BOARDS:
        raise Forbidden(f"it names more things to lock than the limit of {MOST_BOARDS}")
    may_show = all({path, path.partition(".")[0]} & set(policy.show_arguments) for path in choices)
    return Named(tuple(product(*choices.values())), may_show)


def depends_on_defaults(arguments: Json, policy: Policy) -> bool:
    """Whether the request leaves out an argument that the setting `lock` names, so that its default would apply."""
    return any(next(_values_at(path, arguments, NO_DEFAULTS), None) is None for path in policy.lock)


def shown_in(call: Call, policy: Policy) -> tuple[Board, ...]:
    """Work out the boards of a call that began before this policy's lock was configured.

    Only the arguments in `show_arguments` were stored, so this returns none unless those include every `lock` argument.
    """
    if depends_on_defaults(call.arguments, policy):
        return ()
    return named_by(call.arguments, NO_DEFAULTS, policy).for_record()


def _values_at(path: str, value: Json, defaults: Defaults) -> Iterator[str]:
    """The values that a dotted path leads to, through each item of any list on the way."""
    if is_array(value):
        for item in each_item(value):
            yield from _values_at(path, item, defaults)
    elif not path:
        yield from () if is_null(value) else (as_text(value),)
    else:
        by_name = {default.name: default for default in defaults}
        # An argument's own name may have a dot in it, so the whole path is tried as a name first.
        is_one_name = path in by_name or member(value, path) is not None
        name, _, rest = (path, "", "") if is_one_name else path.partition(".")
        given, default = member(value, name), by_name.get(name)
        inner = default.value if default and is_null(given) else given
        yield from _values_at(rest, inner, default.within if default else NO_DEFAULTS)


def as_text(value: Json) -> str:
    """A string's own text, any other value's JSON, or a digest of one that is too long to keep."""
    if size(value) > _LONGEST_VALUE:
        return fingerprint(value)
    words = text(value)
    return canonical(value) if words is None else words


def key_of(values: Values) -> str:
    """Return a board's key: a digest of its values that ignores case, white space and how numbers are written."""
    return digest(b"board", *map(_plain, values))


def _plain(value: str) -> str:
    value = "".join(normalize("NFKC", value).casefold().split())
    if _HEXADECIMAL.fullmatch(value):
        return str(int(value, 16))
    if _DECIMAL.fullmatch(value):
        return format(Decimal(value).normalize(_EXACT) or Decimal(0), "f")
    return _LEADING_ZEROS.sub("", value)


def format_2_lock(upstream_id: str, values: Iterable[str]) -> str:
    """Return a lock's digest as older releases (store format 2) made it.

    `values` are the values of the `lock` arguments as the client spelled them, sorted by the arguments' names.
    """
    return digest(upstream_id.encode(), "lock", *values)


def format_2_locks(upstream_id: str, values: Values) -> Iterator[str]:
    """Yield the digests under which an older release (store format 2) may have locked the board that `values` name.

    That release's digest depended on the spelling and order of the values, so the likely variants are all tried.
    """
    plain = tuple(map(_plain, values))
    for spelling in {values, plain, tuple(value.upper() for value in plain)}:
        for order in islice(permutations(spelling), _MOST_ORDERS):
            yield format_2_lock(upstream_id, order)


class Scopes:
    """Finds the configured upstream that a stored call belongs to, and so the *scope* of its locks.

    Two locks conflict only within one scope: one upstream, or all the upstreams in one `lock_group`.
    """

    def __init__(self, routes: Sequence[Route]) -> None:
        self._routes = routes
        self._by_id = {route.id: route for route in routes}

    def route(self, upstream_id: str, name: str, url: str) -> Route | None:
        """The configured upstream with this id or, if it was renamed or removed, the one that now has the same URL."""
        if route := self._by_id.get(upstream_id):
            return route
        successors = (route for route in self._routes if route.safe_url == url)
        return max(successors, key=lambda route: route.name == name, default=None)


def scope_of(upstream_id: str, group: str) -> str:
    return f"group:{group}" if group else upstream_id
