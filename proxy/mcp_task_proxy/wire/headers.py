"""HTTP headers: which ones pass a proxy, and the ones that MCP mirrors from the body."""

import re
from base64 import b64decode, b64encode
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from mcp_task_proxy.wire.values import Object, text

Headers: TypeAlias = dict[str, str]
"""Header values by lower-case name. Values are decoded as Latin-1, which keeps every byte."""

VERSION = "mcp-protocol-version"
METHOD = "mcp-method"
NAME = "mcp-name"
PARAM_PREFIX = "mcp-param-"
SESSION = "mcp-session-id"
LAST_EVENT_ID = "last-event-id"
IDEMPOTENCY_KEY = "idempotency-key"
QUERY = ":query"
"""The pseudo-header in which the proxy keeps a client's query string.

A query may hold a credential, and this way it gets the same care as the client's other headers.
"""
TRACE_CONTEXT = ("traceparent", "tracestate")
JSON = "application/json"
EVENT_STREAM = "text/event-stream"

PROTOCOL = frozenset({"accept", "content-type", VERSION, METHOD, NAME, SESSION, LAST_EVENT_ID})
"""These headers describe one MCP exchange. They are not copied to a request that the proxy makes for a client."""

_ONE_HOP = frozenset(
    {"connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "host"}
    | {"proxy-authenticate", "proxy-authorization", "proxy-connection", "alt-svc", "date", "server"}
    | {"accept-encoding", "content-encoding", "content-length", "content-digest"}  # The proxy re-encodes each body.
    | {"origin"}  # The proxy checks the client's Origin itself.
)

SINGLE_VALUED = ("content-type", VERSION, SESSION, METHOD)
"""If one of these headers comes twice with the same value, it counts once. A user and an SDK may both have set it."""

_LIST_ITEM = re.compile(r'(?:"[^"]*"|[^,])+')
_SEPARATORS = {"cookie": "; ", "set-cookie": "\n"}  # Each Set-Cookie must go out on a line of its own.

_NAME_PARAM = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    "tasks/get": "taskId",
    "tasks/update": "taskId",
    "tasks/cancel": "taskId",
}
_PLAIN = re.compile(r"([!-~]([ -~]*[!-~])?)?")
_WRAPPED = re.compile(r"=\?base64\?(.*)\?=", re.DOTALL)


def from_pairs(pairs: Iterable[tuple[bytes, bytes]]) -> Headers:
    headers: Headers = {}
    for raw_name, raw_value in pairs:
        name, value = raw_name.decode("latin-1").lower(), raw_value.decode("latin-1")
        headers[name] = headers[name] + _SEPARATORS.get(name, ", ") + value if name in headers else value
    for name in SINGLE_VALUED:
        if name in headers and "," in headers[name] and len(values := distinct_values(name, headers[name])) == 1:
            headers[name] = values[0]
    return headers


def distinct_values(name: str, joined: str) -> list[str]:
    """Split a repeated header's joined value, and drop duplicates. Content types are compared by media type alone."""
    meaning = media_type if name == "content-type" else str
    values: dict[str, str] = {}
    for value in filter(None, map(str.strip, _LIST_ITEM.findall(joined))):
        values.setdefault(meaning(value), value)
    return list(values.values())


def to_pairs(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [
        (name.encode("latin-1"), line)
        for name, value in headers.items()
        for line in value.encode("latin-1").split(b"\n")
    ]


def one_hop(headers: Headers) -> frozenset[str]:
    """The names of the headers that must not pass a proxy: the usual ones, and those that `Connection` lists."""
    if named := headers.get("connection"):
        return _ONE_HOP.union(named.lower().replace(",", " ").split())
    return _ONE_HOP


def read_cookies(header: str) -> Headers:
    pairs = (pair.strip().partition("=") for pair in header.split(";") if pair.strip())
    return {name: value for name, _, value in pairs}


def with_cookies(headers: Headers, cookies: Headers) -> Headers:
    if not cookies:
        return headers
    merged = read_cookies(headers.get("cookie", "")) | cookies
    return headers | {"cookie": "; ".join(f"{name}={value}" for name, value in merged.items())}


def media_type(content_type: str) -> str:
    return content_type.partition(";")[0].strip().lower()


class Accepts(NamedTuple):
    json: bool
    events: bool


@lru_cache(maxsize=64)
def accepts(header: str) -> Accepts:
    """What an `Accept` header allows. `*/*` is taken to allow event streams only if JSON is ruled out."""
    wanted = {media_type(entry): not re.search(r";\s*q=0(\.0*)?\s*$", entry) for entry in (header or "*/*").split(",")}
    json = wanted.get(JSON, wanted.get("application/*", wanted.get("*/*", False)))
    return Accepts(json, wanted.get(EVENT_STREAM, wanted.get("text/*", not json and wanted.get("*/*", False))))


def encode_value(value: str) -> str:
    """The value as an MCP header carries it: as it is, or in base64 if a header could not hold it exactly."""
    if _PLAIN.fullmatch(value) and not _WRAPPED.fullmatch(value):
        return value
    return f"=?base64?{b64encode(value.encode()).decode()}?="


def decode_value(value: str) -> str | None:
    """The inverse of `encode_value`. Returns None if the base64 is not valid."""
    wrapped = _WRAPPED.fullmatch(value)
    try:
        return b64decode(wrapped[1], validate=True).decode() if wrapped else value
    except ValueError:
        return None


def name_of(method: str, params: Object) -> str | None:
    """The tool, prompt, resource or task that a request is about."""
    return text(params.get(_NAME_PARAM[method])) if method in _NAME_PARAM else None


def routing(version: str, method: str, params: Object) -> Headers:
    headers = {VERSION: version, METHOD: encode_value(method)}
    if (name := name_of(method, params)) is not None:
        headers[NAME] = encode_value(name)
    return headers
