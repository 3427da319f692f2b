"""Reduces a tool call to digests, by which the proxy recognizes a repeat of it and knows what it locks."""

from urllib.parse import parse_qsl, urlsplit

from msgspec import Raw, Struct

from mcp_task_proxy.core.locks.boards import Named, as_text, format_2_lock, named_by
from mcp_task_proxy.digests import digest
from mcp_task_proxy.settings import Policy
from mcp_task_proxy.translate.defaults import Defaults, without_defaults
from mcp_task_proxy.wire.values import Json, canonical, detached, fingerprint, is_null, member, size

_LONGEST_SHOWN = 256


class Operation(Struct, frozen=True):
    signatures: tuple[str, ...] = ()
    """Digests of the tool and its arguments, by which a repeat of the call is recognized.

    The first leaves out arguments that equal their defaults. A second, if any, covers the arguments exactly as sent, so
    that it matches an earlier call that was made before the tool's defaults were known.
    """
    lock: str = ""
    shown: dict[str, Raw] = {}
    boards: Named = Named()


def describe(upstream_id: str, tool: str, query: str, arguments: Json, known: Defaults, policy: Policy) -> Operation:
    key, spellings = upstream_id.encode(), spellings_of(arguments, known)
    signatures = tuple([digest(key, tool, query, fingerprint(each)) for each in spellings])
    if not (policy.takes_lock or policy.show_arguments):
        return Operation(signatures)
    defaults = {each.name: each.value for each in known}

    def values(names: tuple[str, ...]) -> dict[str, Json]:
        given = {name: member(spellings[-1], name) for name in names}
        filled = {name: defaults.get(name) if is_null(value) else value for name, value in given.items()}
        return {name: value for name, value in filled.items() if not is_null(value)}

    shown = {name: _clipped(value) for name, value in values(policy.show_arguments).items()}
    if not (boards := named_by(spellings[-1], known, policy)).each:
        return Operation(signatures, "", shown)
    lock = format_2_lock(upstream_id, [as_text(value) for _, value in sorted(values(policy.lock).items())])
    return Operation(signatures, lock, shown, boards)


def spellings_of(arguments: Json, known: Defaults) -> list[Json]:
    arguments = {} if is_null(arguments) else arguments
    plain = without_defaults(arguments, known) if known else arguments
    return [arguments] if plain is arguments else [plain, arguments]


def format_1_signatures(secret: bytes, upstream_id: str, tool: str, arguments: Json, known: Defaults) -> list[str]:
    return [digest(secret, upstream_id, tool, canonical(each)) for each in spellings_of(arguments, known)]


def effective_query(query: str, upstream_url: str) -> str:
    """The parameters of a client's URL query that reach the upstream, sorted and decoded so that they compare equal."""
    configured = {key.lower() for key, _ in parse_qsl(urlsplit(upstream_url).query, keep_blank_values=True)}
    pairs = parse_qsl(query, keep_blank_values=True, encoding="latin-1")
    kept = sorted((pair for pair in pairs if pair[0].lower() not in configured), key=lambda pair: pair[0])
    return repr(kept) if kept else ""


def _clipped(value: Json) -> Raw:
    return detached(value if size(value) <= _LONGEST_SHOWN else f"({size(value)} bytes)")
