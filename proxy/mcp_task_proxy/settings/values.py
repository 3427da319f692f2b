"""The types of the settings' values, each with the check that it must pass.

A check's message completes the sentence "<setting>: …", and never quotes a value that could be a secret.
"""

import json
import re
from contextlib import suppress
from ipaddress import ip_address
from os.path import expanduser
from pathlib import Path
from stat import S_ISREG
from typing import Annotated, TypeVar
from urllib.parse import SplitResult, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr

SQLITE = "sqlite:///"
NO_FORWARD_PROXY = "off"

_HOSTNAME = r"[a-z0-9_-]+(\.[a-z0-9_-]+)*\.?"
_HOST = rf"({_HOSTNAME}|\[[0-9a-f:.]+\])"
_PORT = r"(:[0-9]{1,5})?"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_MANAGED_HEADER = re.compile(
    r"connection|keep-alive|proxy-(authenticate|authorization|connection)|te|trailer|transfer-encoding"
    r"|upgrade|accept(-encoding)?|content-(encoding|length|type)|last-event-id|mcp-.*"
)
_PUNCTUATION = str.maketrans("-./ ", "____")


def fold(name: str) -> str:
    """Normalize a name's case and punctuation, so that `X_API_KEY` in an environment variable matches `x-api-key`."""
    return name.lower().translate(_PUNCTUATION)


def _matching(pattern: str, text: str, problem: str) -> str:
    if not re.fullmatch(pattern, text):
        raise ValueError(problem)
    return text


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _items(value: object) -> object:
    if not isinstance(value, str):
        return value
    # A string is a JSON list if it starts with `["` or `[]`, and is otherwise split at commas. A bracket alone is not
    # enough, since an IPv6 address starts with one too.
    if not re.match(r'\s*\[\s*["\]]', value):
        return [item.strip() for item in value.split(",")]
    try:
        return json.loads(value)
    except ValueError as error:
        raise ValueError(f"is not valid JSON: {error}") from None


def _listen_host(host: str) -> str:
    with suppress(ValueError):
        return str(ip_address(host.removeprefix("[").removesuffix("]")))
    return _matching(_HOSTNAME, host, "should be an IP address or a host name, with no scheme or port")


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _allowed_host(host: str) -> str:
    return _matching(rf"\*|(\*\.)?{_HOST}{_PORT}", host, "should be name, name:port, *.suffix or *")


def _allowed_origin(origin: str) -> str:
    origin = _matching(
        rf"\*|[a-z][a-z0-9+.-]*://{_HOST}{_PORT}",
        origin.removesuffix("/"),
        "should be scheme://host[:port], with no path or wildcard, or * alone",
    )
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))


def _split_url(url: str, schemes: tuple[str, ...], problem: str) -> SplitResult:
    _matching(r"[^\x00-\x20\x7f]*", url, "should have no spaces or control characters")
    with suppress(ValueError):  # urllib's error is not shown, because it can quote part of a password
        parts = urlsplit(url)
        if parts.scheme in schemes and parts.hostname and parts.port != 0:
            return parts
    raise ValueError(problem)


def _upstream_url(url: str) -> str:
    parts = _split_url(url.strip(), ("http", "https"), "should be a URL like http://host[:port]/mcp")
    if parts.username is not None:
        raise ValueError("should have no user name or password; put credentials in upstreams.<name>.headers")
    return parts.geturl()


def _public_url(url: str) -> str:
    problem = "should be the URL of the proxy's root, like https://host[:port][/prefix], with no user name or query"
    parts = _split_url(url.strip(), ("http", "https"), problem)
    _matching(r"[^?#]*", url, problem)
    origin = _allowed_origin(f"{parts.scheme}://{_matching(_HOST + _PORT, parts.netloc.lower(), problem)}")
    problem = "its path should have only letters, digits and . _ ~ - between single slashes"
    return origin + _matching(r"(/(?!\.\.?(/|$))[A-Za-z0-9._~-]+)*", parts.path.removesuffix("/"), problem)


def _forward_proxy(value: str) -> str:
    if (word := value.strip().lower()) in ("env", NO_FORWARD_PROXY):
        return word
    problem = f"should be a URL like http://[user:password@]host:port, env or {NO_FORWARD_PROXY}"
    parts = _split_url(value.strip(), ("http", "https"), problem)
    if parts.path not in ("", "/") or parts.query or parts.fragment:
        raise ValueError(f"{problem}; percent-encode any / ? or # in a password")
    return parts.geturl()


def _store_url(url: str) -> str:
    if url == f"{SQLITE}:memory:":
        raise ValueError("should name a file, because calls in memory would not survive a restart")
    if url.startswith(SQLITE) and url != SQLITE:
        return SQLITE + expanduser(url.removeprefix(SQLITE))
    problem = "should be sqlite:///relative/path, sqlite:////absolute/path or redis[s]://host[:port][/db]"
    return _split_url(url, ("redis", "rediss"), problem).geturl()


def _upstream_name(name: str) -> str:
    problem = "the name goes in a URL path: start with a letter or digit, then use those and . _ -"
    return _matching(r"[A-Za-z0-9][A-Za-z0-9._-]*", name, problem)


def _caller_name(name: str) -> str:
    return _matching(
        r"[A-Za-z0-9][A-Za-z0-9._@-]*", name, "start the name with a letter or digit, then use those and . _ @ -"
    )


def _word(text: str) -> str:
    """Check a name or a pattern, and return it without surrounding spaces.

    One that is empty, in quotes or has an invisible character is refused, since it would silently never match.
    """
    word = _matching(r"(?s).+", text.strip(), "is empty")
    if not word.isprintable():
        raise ValueError("should have no control or invisible characters")
    return _matching(r"""[^"'].*(?<!["'])""", word, "should have no quotes around it")


def _argument_name(name: str) -> str:
    return _matching(r"[^\[*,][^*,]*", name, "should be one argument's whole name, with no wildcard, comma or brackets")


def _lock_value(value: object) -> object:
    """Normalize `lock_value`, which names the board that a tool locks. Integers become text, and "" means none."""
    if value == "":
        return ()
    parts = [value] if type(value) is int else _items(value)
    return [str(part) if type(part) is int else part for part in parts] if isinstance(parts, list) else parts


def _grant(pattern: str) -> str:
    return _matching(r"[^/\s,]+(/[^,]+)?", pattern, "should be upstream or upstream/tool, where * stands for any text")


def _not_empty(items: tuple[str, ...]) -> tuple[str, ...]:
    if not items:
        raise ValueError("should have at least one pattern")
    return items


def _header_name(name: str) -> str:
    if _MANAGED_HEADER.fullmatch(name):
        raise ValueError(f"the proxy manages the {name} header itself")
    return _matching(r"[a-z0-9!#$%&'*+.^_`|~-]+", name, "is not a legal header name")


def _header_value(secret: SecretStr) -> SecretStr:
    problem = "a header's value should be one line of printable ASCII, and not empty"
    return SecretStr(_matching(r"[\t -~]+", secret.get_secret_value().strip(), problem))


def _token(secret: SecretStr) -> SecretStr:
    token = _matching(r"(?s).+", secret.get_secret_value().strip(), "is empty")
    problem = "should be the bare token: printable ASCII with no 'Bearer', space, comma, quote or bracket"
    return SecretStr(_matching(r"""((?![,"'\[\]])[!-~])+""", token, problem))


def _read(path: Path) -> str:
    try:
        if not S_ISREG(path.stat().st_mode):  # a pipe would be empty when read a second time
            raise ValueError("should be the path of a regular file, not a folder or a pipe")
        return path.read_text("utf-8-sig", errors="replace")
    except OSError as error:  # the message leaves out the path, since people paste the secret in its place
        raise ValueError(f"should be the path of a readable file ({error.strerror})") from None


def read_header(path: Path) -> str:
    """Read a header's value from its file. Raises `ValueError` if the file is unreadable or has no legal value."""
    return _header_value(SecretStr(_read(path))).get_secret_value()


def read_tokens(path: Path) -> list[str]:
    """The tokens in a file, one to a line. Raises `ValueError` if there are none."""
    lines = (line.strip() for line in _read(path).splitlines())
    tokens = [_token(SecretStr(line)).get_secret_value() for line in lines if line and not line.startswith("#")]
    if not tokens:
        raise ValueError("the file holds no token")
    return tokens


def _readable(path: Path) -> Path:
    _read(path)
    return path


def _header_file(path: Path) -> Path:
    read_header(path)
    return path


def _token_file(path: Path) -> Path:
    read_tokens(path)
    return path


def _output_file(path: Path) -> Path:
    if path.is_dir():
        raise ValueError("should be the path of a file, not a folder")
    return path


T = TypeVar("T")
Items = Annotated[tuple[T, ...], BeforeValidator(_items)]
Lowered = Annotated[T, BeforeValidator(_lower)]
Number = Annotated[T, BeforeValidator(_not_boolean)]

Count = Number[Annotated[int, Field(gt=0)]]
Port = Number[Annotated[int, Field(ge=0, le=65535)]]
Seconds = Number[Annotated[float, Field(gt=0, allow_inf_nan=False)]]
SecondsOrZero = Number[Annotated[float, Field(ge=0, allow_inf_nan=False)]]
ListenHost = Annotated[Lowered[str], AfterValidator(_listen_host)]
AllowedHost = Annotated[Lowered[str], AfterValidator(_allowed_host)]
AllowedOrigin = Annotated[Lowered[str], AfterValidator(_allowed_origin)]
UpstreamName = Annotated[str, AfterValidator(_upstream_name)]
UpstreamUrl = Annotated[str, AfterValidator(_upstream_url)]
StoreUrl = Annotated[str, AfterValidator(_store_url)]
HeaderName = Annotated[Lowered[str], AfterValidator(_header_name)]
HeaderValue = Annotated[SecretStr, AfterValidator(_header_value)]
HeaderFile = Annotated[Path, AfterValidator(_header_file)]
ReadableFile = Annotated[Path, AfterValidator(_readable)]
Token = Annotated[SecretStr, AfterValidator(_token)]
TokenFile = Annotated[Path, AfterValidator(_token_file)]
OutputFile = Annotated[Path, AfterValidator(_output_file)]
PublicUrl = Annotated[str, AfterValidator(_public_url)]
ForwardProxy = Annotated[str, AfterValidator(_forward_proxy)]
CallerName = Annotated[str, AfterValidator(_caller_name)]
Word = Annotated[str, AfterValidator(_word)]
ArgumentName = Annotated[Word, AfterValidator(_argument_name)]
LockValue = Annotated[tuple[Word, ...], BeforeValidator(_lock_value)]
LockGroup = Lowered[Word]
Patterns = Annotated[Items[Word], AfterValidator(_not_empty)]
Grants = Annotated[Items[Annotated[Word, AfterValidator(_grant)]], AfterValidator(_not_empty)]
