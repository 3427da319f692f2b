"""Reads settings from a TOML file, the environment and flags, and says where a wrong one came from.

The file, each variable and each flag is a layer: a nested table. Layers are laid over one another in that order, and
the result is validated once. pydantic-settings is not used, since it ignores a misspelt variable and cannot say which
layer a value came from.
"""

import json
import os
import re
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.logs import printable
from mcp_task_proxy.settings import SQLITE, CallerSettings, ClientSettings, Settings, UpstreamSettings, fold
from mcp_task_proxy.settings.models import Conflict

PREFIX = "MCP_TASK_PROXY_"

# Kubernetes injects variables with our prefix for a Service named mcp-task-proxy or mcp-task-proxy-something.
# This matches them, as NAME=value, so that they are not refused as unknown settings.
_SERVICE_LINK = re.compile(
    rf"{PREFIX}(?!(UPSTREAMS|CALLERS|CLIENTS)__)(\w+_)?"
    r"(SERVICE_(HOST|PORT(_\w+)?)=|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?=|PORT=(tcp|udp|sctp)://)"
)
_HEADER_TABLES = ("headers", "header_files")
_PATH_SETTINGS = ("ca_bundle", "client_cert", "client_key", "header_files")
_HOMES: dict[str, type[BaseModel]] = {
    "upstreams": UpstreamSettings,
    "callers": CallerSettings,
    "clients": ClientSettings,
}
_TOKEN_VARIABLE = re.compile(rf"{PREFIX}(AUTH_TOKENS|CALLERS(__.*)?)", re.IGNORECASE)
_QUOTED = re.compile(r"""(?s)(["']).*\1""")
# An error message may quote a setting's rejected value only for these pydantic error types, where the setting is a
# number, a boolean or one of a few choices. Any other setting's value could be a secret.
_QUOTABLE = re.compile(r"(int|float|bool)_(parsing|from_float)|(greater|less)_than.*|finite_number|literal_error")
_PLAIN_WORDS = {"missing": "is required", "tuple_type": "should be a list", "path_type": "should be a path"}

Key = tuple[str, ...]
Table = dict[str, Any]


def load_settings(config: Path | None = None, **flags: object) -> Settings:
    """Flags beat the environment, which beats the file. A flag that is None was not given."""
    layers = [_file(config)] if config else []
    layers += [*_variables(), *_flags(flags)]
    merged = _Merged()
    for layer in layers:
        merged.add(layer)
    settings = merged.validate()

    # An empty variable counts as unset. But an empty token variable is usually a secret that failed to arrive,
    # and ignoring it would leave the proxy open to everyone.
    name = min(filter(_TOKEN_VARIABLE.fullmatch, _own_variables()), default=None)
    if name and not (settings.requires_token or settings.allow_anonymous):
        raise StartupError(
            f"{printable(name[len(PREFIX) :].lower().replace('__', '.'))} (from {printable(name)}): is empty, "
            "which would let anyone in; give a token, remove the variable, or set allow_anonymous"
        )
    return settings


@dataclass(frozen=True)
class _Layer:
    origin: str
    table: Table
    folder: Path | None = None
    """The folder of the config file, where its relative paths start. None for a variable or a flag."""

    @property
    def is_variable(self) -> bool:
        return self.origin.upper().startswith(PREFIX) and self.folder is None


def _file(path: Path) -> _Layer:
    try:
        text = path.read_text("utf-8-sig")
        return _Layer(str(path), tomllib.loads(text), path.absolute().parent)
    except OSError as error:
        problem = f"cannot be read: {error.strerror}"
    except UnicodeDecodeError:
        problem = "is not UTF-8 text; save it as UTF-8"
    except tomllib.TOMLDecodeError as error:
        problem = f"is not valid TOML: {error}"
        if "\N{NO-BREAK SPACE}" in text:  # text pasted from a web page has these, and they look like spaces
            problem += "; it has non-breaking spaces, which TOML does not take for spaces"
    raise StartupError(f"config file {path} {problem}")


def _own_variables() -> dict[str, str]:
    return {
        name: text
        for name, text in os.environ.items()
        if name.upper().startswith(PREFIX) and not _SERVICE_LINK.match(f"{name}={text}")
    }


def _variables() -> Iterator[_Layer]:
    # Sorting puts a variable that holds a whole table before the variables that override one of its entries.
    for name, text in sorted(_own_variables().items()):
        key = name[len(PREFIX) :].lower().split("__")
        if len(key) == 4 and key[2] in _HEADER_TABLES:
            key[3] = key[3].replace("_", "-")
        value: Any = text.strip() or None
        for part in reversed(key):
            value = {part: value}
        layer = _Layer(name, value)
        if _QUOTED.fullmatch(text.strip()):
            problem = "is in quotes, which `docker run --env-file` passes on as part of the value; remove them"
            raise _refusal(tuple(key), layer, problem)
        yield layer


def _flags(flags: dict[str, object]) -> Iterator[_Layer]:
    for name, value in flags.items():
        yield _Layer(f"--{name.removesuffix('_url').replace('_', '-')}", {name: value})


class _Merged:
    """The layers merged into one table. It remembers which layer set each key, so that an error can name it."""

    def __init__(self) -> None:
        self._table: Table = {}
        self._set_by: dict[Key, _Layer] = {}

    def add(self, layer: _Layer) -> None:
        self._overlay(self._table, layer.table, Settings, (), layer)

    def validate(self) -> Settings:
        self._drop_overridden_headers()
        try:
            settings = Settings.model_validate(self._table)
        except ValidationError as error:
            raise self._explain(error.errors()[0]) from None
        self._refuse_file_names_as_tokens(settings)
        return settings

    def _refuse_file_names_as_tokens(self, settings: Settings) -> None:
        """Refuse a file's name under `tokens`. Otherwise the name itself would be a valid, guessable token."""
        for (name, caller), spelling in zip(settings.callers.items(), self._table.get("callers", ()), strict=True):
            for token in caller.tokens:
                layer = self._set_by["callers", spelling, "tokens"]
                if os.path.isfile((layer.folder or Path()) / token.get_secret_value()):
                    raise _refusal(("callers", name, "tokens"), layer, "names a file; did you mean token_files?")

    def _overlay(self, below: Table, above: object, shape: Any, at: Key, layer: _Layer) -> None:
        """Merge one layer's table, `above`, into `below`. `at` is their key, and `shape` is their type."""
        seen = set()
        for spelling, value in _as_table(above, at, layer).items():
            name, inner = _entry(shape, spelling, at, layer)
            name = next((known for known in below if fold(known) == fold(name)), name)
            key = (*at, name)
            if fold(name) in seen:
                raise _refusal(key, layer, "is given twice, in different spellings")
            seen.add(fold(name))
            if value is None:
                continue
            if _is_table(inner):
                table = below.get(name, {})
                self._overlay(table, value, inner, key, layer)
                if not table and layer.is_variable:
                    continue  # an empty variable counts as unset, so it must not create an empty table
                below[name] = table
                self._set_by.setdefault(key, layer)
            else:
                below[name] = _anchored(value, key, layer.folder)
                self._set_by[key] = layer

    def _drop_overridden_headers(self) -> None:
        """Drop each upstream header from the config file that an environment variable also sets.

        Merging alone would keep both if one is under `headers` and the other under `header_files`.
        """
        headers = [key for key in self._set_by if len(key) == 4 and key[2] in _HEADER_TABLES]
        overriding = {(key[1], fold(key[3])) for key in headers if self._set_by[key].is_variable}
        for key in headers:
            _, upstream, table, name = key
            if (upstream, fold(name)) in overriding and not self._set_by[key].is_variable:
                del self._table["upstreams"][upstream][table][name]

    def _explain(self, error: ErrorDetails) -> StartupError:
        key = tuple(part for part in error["loc"] if isinstance(part, str) and part != "[key]")
        if isinstance(conflict := error.get("ctx", {}).get("error"), Conflict):
            key += conflict.key
            return _refusal(key, self._set_by[key], conflict.problem)
        layer = self._set_by.get(key) or self._set_by[key[:-1]]
        problem = _PLAIN_WORDS.get(error["type"]) or re.sub(r"^(Value error,|Input) ", "", error["msg"])
        if _QUOTABLE.fullmatch(error["type"]):
            problem = f"{problem.partition(', unable to')[0]}, not {error['input']!r}"
        if error["type"] == "missing" and key[-1] == "allow":
            problem += ': list what this caller may use, as in ["lab", "rack/read_*"], or ["*"] for everything'
        if isinstance(index := error["loc"][-1], int):
            problem = f"item {index + 1}: {problem}"
        return _refusal(key, layer, problem)


def _is_table(shape: Any) -> bool:
    return get_origin(shape) is dict or (isinstance(shape, type) and issubclass(shape, BaseModel))


def _as_table(value: object, at: Key, layer: _Layer) -> Table:
    expected = "a JSON object, or have its entries set as NAME__KEY" if layer.is_variable else "a table"
    if layer.is_variable and isinstance(value, str) and value.startswith("{"):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise _refusal(at, layer, f"is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise _refusal(at, layer, f"should be {expected}")
    return value


def _entry(shape: Any, spelling: str, at: Key, layer: _Layer) -> tuple[str, Any]:
    """The standard name and the type of a key, given the user's `spelling` of it. Refuses a key that `shape` lacks."""
    if get_origin(shape) is dict:
        return spelling, get_args(shape)[1]
    name = fold(spelling)
    if name not in shape.model_fields:
        raise _refusal((*at, spelling), layer, f"unknown setting; {_hint(name, shape, layer)}")
    return name, shape.model_fields[name].annotation


def _hint(name: str, shape: type[BaseModel], layer: _Layer) -> str:
    homes = [f"under {table}.<name>" for table, model in _HOMES.items() if name in model.model_fields]
    if name in Settings.model_fields:
        homes.insert(0, "at the top level" + ("" if layer.is_variable else ", above the first [table]"))
    if homes:
        return f"it belongs {', or '.join(homes)}{'; did you mean upstream_url?' * (name == 'url')}"
    if layer.is_variable and any(name.startswith(f"{table}_") for table in _tables(shape)):
        return "levels are joined by two underscores, as in UPSTREAMS__LAB__URL"
    longer = [known for known in shape.model_fields if name and known.startswith(name)]
    if close := longer or get_close_matches(name, shape.model_fields, n=1):
        return f"did you mean {' or '.join(close)}?"
    return "docs/reference/configuration.md lists them all"


def _tables(shape: type[BaseModel]) -> list[str]:
    return [name for name, field in shape.model_fields.items() if _is_table(field.annotation)]


def _anchored(value: object, key: Key, folder: Path | None) -> object:
    """If the setting is a relative path, make it start at `folder`, so that the working directory does not matter."""
    if folder is None:
        return value
    if key[0] == "callers" and key[-1] == "token_files" and isinstance(value, str | list):
        return [_anchored_path(each, folder) for each in ([value] if isinstance(value, str) else value)]
    if key == ("audit_file",) or (len(key) > 2 and key[2] in _PATH_SETTINGS):
        return _anchored_path(value, folder)
    if key == ("store_url",) and (file := re.fullmatch(rf"{SQLITE}(?!:memory:)(.+)", str(value))):
        return f"{SQLITE}{folder / os.path.expanduser(file[1])}"
    return value


def _anchored_path(value: object, folder: Path) -> object:
    return folder / os.path.expanduser(value) if isinstance(value, str) else value


def _refusal(key: Key, layer: _Layer, problem: str) -> StartupError:
    # Hide whatever follows a colon or an equals sign in the key, since people paste a whole "Name: secret" header there
    # by mistake.
    setting = ".".join(re.sub(r"(?s)(?<=[:=]).+", "…", part) for part in key)
    return StartupError(printable(f"{setting} (from {layer.origin}): {problem}"))
