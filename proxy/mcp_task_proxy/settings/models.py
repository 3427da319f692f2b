"""The settings, the rules between them, and the routes that they describe."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from platformdirs import user_state_path
from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from mcp_task_proxy.digests import digest
from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.settings.jobs import JobSettings
from mcp_task_proxy.settings.values import (
    NO_FORWARD_PROXY,
    SQLITE,
    AllowedHost,
    AllowedOrigin,
    ArgumentName,
    CallerName,
    Count,
    ForwardProxy,
    Grants,
    HeaderFile,
    HeaderName,
    HeaderValue,
    Items,
    ListenHost,
    LockGroup,
    LockValue,
    Lowered,
    OutputFile,
    Patterns,
    Port,
    PublicUrl,
    ReadableFile,
    Seconds,
    SecondsOrZero,
    StoreUrl,
    Token,
    TokenFile,
    UpstreamName,
    UpstreamUrl,
    Word,
    fold,
    is_loopback,
    read_header,
    read_tokens,
)

DEFAULT_ROUTE = "default"


class Conflict(ValueError):
    """The error for a setting that is valid by itself, but conflicts with another setting."""

    def __init__(self, key: tuple[str, ...], problem: str) -> None:
        super().__init__(f"{'.'.join(key)}: {problem}")
        self.key = key
        """The path to the offending setting, relative to the table whose validator raised this."""
        self.problem = problem


class Table(BaseModel, frozen=True):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class Policy(Table, frozen=True):
    """The settings that can be given globally, for one upstream or for one tool. They govern a single tool call."""

    hold: Lowered[Literal["sse", "json", "redirect"]] = "sse"
    use_tasks: bool = True
    early_polls: bool = True
    on_cancel: Lowered[Literal["cancel", "keep"]] = "cancel"
    rejoin: bool = True
    rejoin_after_seconds: SecondsOrZero = 30
    replay_seconds: SecondsOrZero = 0
    task_errors: Lowered[Literal["tool_result", "rpc_error"]] = "tool_result"
    lock: Items[ArgumentName] = ()
    lock_value: LockValue = ()
    lock_wait_seconds: SecondsOrZero = 0
    lock_reserve_seconds: SecondsOrZero = 0
    lock_expiry_seconds: Seconds | None = None
    lock_after_cancel: Lowered[Literal["release", "hold"]] = "release"
    record_first: Lowered[Literal["auto", "always", "never"]] = "auto"
    show_arguments: Items[ArgumentName] = ()

    @property
    def takes_lock(self) -> bool:
        return bool(self.lock or self.lock_value)

    @model_validator(mode="after")
    def _lock_is_recorded(self) -> Self:
        if self.takes_lock and self.record_first == "never":
            raise Conflict(("record_first",), 'cannot be "never" beside a lock, which is taken in the store')
        if self.replay_seconds and self.record_first == "never":
            raise Conflict(("record_first",), 'cannot be "never" beside replay_seconds, which works through the store')
        return self


def _merged(*levels: Policy) -> Policy:
    """Combine the global, upstream and tool levels. A later level overrides only the fields that it sets itself."""
    fields = Policy.model_fields.keys()
    given: dict[str, Any] = {}
    for level in levels:
        # `lock = []` means no lock at all, so it also drops a `lock_value` inherited from an earlier level.
        if "lock" in level.model_fields_set and not level.lock:
            given.pop("lock_value", None)
        given |= {name: getattr(level, name) for name in level.model_fields_set & fields}
    # Skip validation. It refuses a lock together with `record_first = "never"`, but the two may come from different
    # levels, and then the lock takes precedence.
    return Policy.model_construct(**given)


@dataclass(frozen=True)
class Route:
    """One upstream, ready to serve: its secret files are read and its policies merged."""

    name: str
    path: str
    url: str = field(repr=False)
    safe_url: str
    headers: dict[str, str] = field(repr=False, hash=False)
    ca_bundle: Path | None
    client_cert: Path | None
    client_key: Path | None
    default_policy: Policy
    tool_policies: Mapping[str, Policy] = field(hash=False)
    header_files: dict[str, Path] = field(default_factory=dict, hash=False)
    """For each of `headers` whose value was read from a file, that file."""
    forward_proxy: str | None = field(default=None, repr=False)
    """The HTTP proxy through which to reach the upstream, or None to connect directly.

    It is a URL, which may hold a password, or `env` to take it from the environment.
    """
    jobs: Mapping[str, JobSettings] = field(default_factory=dict, hash=False)
    """The upstream's jobs, by the name that clients call. A job shows start, status and result tools as one tool."""
    lock_group: str = ""

    @cached_property
    def id(self) -> str:
        """A digest that is stored with this upstream's records, so that a proxy with other upstreams ignores them."""
        return digest(b"upstream", self.path, self.url)

    @cached_property
    def has_lock(self) -> bool:
        return any(policy.takes_lock for policy in (self.default_policy, *self.tool_policies.values()))

    def job_started_by(self, tool: str) -> str | None:
        """The name of the entry in the `jobs` settings whose start tool is `tool`, or None.

        Case and separators are ignored in the comparison, since a server may ignore them too.
        """
        return next((name for name, job in self.jobs.items() if fold(job.start) == fold(tool)), None)

    def policy(self, tool: str) -> Policy:
        return self.tool_policies.get(fold(tool), self.default_policy) if self.tool_policies else self.default_policy


class UpstreamSettings(Policy, frozen=True):
    url: UpstreamUrl = Field(repr=False)
    headers: dict[HeaderName, HeaderValue] = {}
    header_files: dict[HeaderName, HeaderFile] = {}
    ca_bundle: ReadableFile | None = None
    client_cert: ReadableFile | None = None
    client_key: ReadableFile | None = None
    forward_proxy: ForwardProxy | None = Field(default=None, repr=False)
    lock_group: LockGroup | None = None
    tools: dict[str, Policy] = {}
    jobs: dict[Word, JobSettings] = {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.client_key and not self.client_cert:
            raise ValueError("client_key needs client_cert")
        if twice := self.headers.keys() & self.header_files.keys():
            raise ValueError(f"{min(twice)} is in both headers and header_files; keep one")
        return self

    @model_validator(mode="after")
    def _jobs_are_distinct(self) -> Self:
        started: dict[str, str] = {}
        for name, job in self.jobs.items():
            if (first := started.setdefault(fold(job.start), name)) != name:
                raise Conflict(("jobs", name, "start"), f"{job.start} already starts the job {first}")
        for name, job in self.jobs.items():
            if name in job.follow_up_tools.values() or started.get(fold(name), name) != name:
                raise Conflict(("jobs", name), "has the name of a tool that a job calls; choose another")
        for tool in self.tools:
            if fold(name := started.get(fold(tool), tool)) != fold(tool):
                raise Conflict(("tools", tool), f"starts the job {name}, so its settings belong under tools.{name}")
        return self


class ClientSettings(Table, frozen=True):
    """What a kind of client can do. These settings override the built-in table of clients."""

    match: Patterns
    """Case-insensitive shell patterns. These settings apply if one matches `clientInfo.name` or the `User-Agent`."""
    resumes: bool | None = None
    deadline_seconds: Seconds | None = None


class CallerSettings(Table, frozen=True):
    """One `[callers.<name>]` table: the bearer tokens that a team or agent shows to the proxy, and what it may use."""

    tokens: Items[Token] = ()
    token_files: Items[TokenFile] = ()
    allow: Grants
    """The upstreams and tools that the caller may use.

    Case and punctuation count in these patterns, because to a server `Read.All` and `read_all` may be two tools.
    """
    max_held_calls: Count | None = None

    @model_validator(mode="after")
    def _has_a_token(self) -> Self:
        if not self.tokens and not self.token_files:
            raise ValueError("needs tokens or token_files")
        return self

    def all_tokens(self) -> list[str]:
        """The caller's `tokens`, and those now in its `token_files`. Raises `ValueError` if a file is unusable."""
        given = [token.get_secret_value() for token in self.tokens]
        return given + [token for file in self.token_files for token in read_tokens(file)]

    def allows_upstream(self, upstream: str) -> bool:
        return bool(self.tool_patterns(upstream))

    def allows_tool(self, upstream: str, tool: str) -> bool:
        return any(fnmatchcase(tool, pattern) for pattern in self.tool_patterns(upstream))

    def allows_every_tool(self, upstream: str) -> bool:
        return "*" in self.tool_patterns(upstream)

    def tool_patterns(self, upstream: str) -> list[str]:
        grants = (pattern.partition("/") for pattern in self.allow)
        return [tools or "*" for upstreams, _, tools in grants if fnmatchcase(upstream, upstreams)]


class Settings(Policy, frozen=True):
    host: ListenHost = "127.0.0.1"
    port: Port = 8080
    public_url: PublicUrl | None = None
    upstream_url: UpstreamUrl | None = Field(default=None, repr=False)
    upstreams: dict[UpstreamName, UpstreamSettings] = {}
    forward_proxy: ForwardProxy | None = Field(default=None, repr=False)
    store_url: StoreUrl | None = Field(default=None, repr=False)
    auth_tokens: Items[Token] = ()
    callers: dict[CallerName, CallerSettings] = {}
    allow_anonymous: bool = False
    allowed_origins: Items[AllowedOrigin] = ()
    allowed_hosts: Items[AllowedHost] = ()
    identity_headers: Items[HeaderName] = ("authorization", "x-api-key")
    keepalive_seconds: Seconds = 10
    max_stream_seconds: Seconds | None = None
    reconnect_seconds: SecondsOrZero = 3
    client_deadline_seconds: Seconds | None = None
    clients: dict[str, ClientSettings] = {}
    retention_seconds: Seconds = 900
    keep_undelivered_seconds: SecondsOrZero = 7 * 24 * 3600
    upstream_outage_seconds: Seconds = 900
    drain_seconds: SecondsOrZero = 5
    max_held_calls: Count = 15_000
    max_sessions: Count = 50_000
    max_buffered_mib: Count = 1024
    audit_file: OutputFile | None = None
    log_level: Lowered[Literal["debug", "info", "warning", "error"]] = "info"
    log_format: Lowered[Literal["text", "json"]] = "text"

    @field_validator("upstreams")
    @classmethod
    def _one_default(cls, upstreams: dict[str, UpstreamSettings], info: ValidationInfo) -> dict[str, UpstreamSettings]:
        if info.data.get("upstream_url") and DEFAULT_ROUTE in map(fold, upstreams):
            raise ValueError(f'the name "{DEFAULT_ROUTE}" is taken by upstream_url; choose another')
        return upstreams

    @model_validator(mode="after")
    def _redirects_have_a_limit(self) -> Self:
        for key, policy in self._policies():
            if policy.hold == "redirect" and self.max_stream_seconds is None:
                raise Conflict((*key, "hold"), '"redirect" needs max_stream_seconds, to know when to redirect')
        return self

    @model_validator(mode="after")
    def _tokens_have_one_owner(self) -> Self:
        owners = {token.get_secret_value(): "auth_tokens" for token in self.auth_tokens}
        for name, caller in self.callers.items():
            for token in caller.all_tokens():
                if (owner := owners.setdefault(token, f"callers.{name}")) != f"callers.{name}":
                    raise Conflict(("callers", name), f"shares a token with {owner}; give each its own")
        return self

    @model_validator(mode="after")
    def _paths_are_distinct(self) -> Self:
        if self.upstream_url and (name := self.public_prefix[1:]) in self.upstreams:
            raise Conflict(("public_url",), f"/{name}/mcp would be both upstream_url and upstreams.{name}; rename one")
        return self

    def _policies(self) -> Iterator[tuple[tuple[str, ...], Policy]]:
        yield (), self
        for name, upstream in self.upstreams.items():
            yield ("upstreams", name), upstream
            for tool, policy in upstream.tools.items():
                yield ("upstreams", name, "tools", tool), policy

    @property
    def public_prefix(self) -> str:
        return urlsplit(self.public_url or "").path

    @property
    def requires_token(self) -> bool:
        """Whether a client's `Authorization` is meant for the proxy, and not for an upstream."""
        return bool(self.auth_tokens or self.callers)

    @property
    def store(self) -> str:
        """The URL of the store to use. It may hold a password."""
        return self.store_url or f"{SQLITE}{user_state_path('mcp-task-proxy', appauthor=False) / 'store.db'}"

    def routes(self) -> list[Route]:
        routes = [self._route(name, f"/{name}/mcp", upstream) for name, upstream in self.upstreams.items()]
        if self.upstream_url:
            routes.insert(0, self._route(DEFAULT_ROUTE, "/mcp", UpstreamSettings(url=self.upstream_url)))
        return routes

    def _route(self, name: str, path: str, upstream: UpstreamSettings) -> Route:
        headers = {header: value.get_secret_value() for header, value in upstream.headers.items()}
        headers |= {header: read_header(file) for header, file in upstream.header_files.items()}
        forward_proxy = upstream.forward_proxy or self.forward_proxy
        return Route(
            name=name,
            path=path,
            url=upstream.url,
            safe_url=urlsplit(upstream.url)._replace(query="", fragment="").geturl(),
            headers=headers,
            ca_bundle=upstream.ca_bundle,
            client_cert=upstream.client_cert,
            client_key=upstream.client_key,
            default_policy=_merged(self, upstream),
            tool_policies={fold(tool): _merged(self, upstream, own) for tool, own in upstream.tools.items()},
            header_files=upstream.header_files,
            jobs=upstream.jobs,
            forward_proxy=None if forward_proxy == NO_FORWARD_PROXY else forward_proxy,
            lock_group=upstream.lock_group or "",
        )

    def check_servable(self) -> None:
        """Raise `StartupError` if there is no upstream, or if anyone on the network could use one's credentials."""
        if not self.upstream_url and not self.upstreams:
            raise StartupError(
                "no upstream is configured: pass --upstream URL, set MCP_TASK_PROXY_UPSTREAM_URL, "
                "or name one in a --config file"
            )
        self._check_grants()
        if self.requires_token or self.allow_anonymous or is_loopback(self.host):
            return
        for name, upstream in self.upstreams.items():
            if upstream.headers or upstream.header_files or upstream.client_cert:
                raise StartupError(
                    f"anyone who can reach {self.host} could use the credentials of upstreams.{name}: "
                    "set auth_tokens, or allow_anonymous if something else guards the proxy, or name its callers"
                )

    def _check_grants(self) -> None:
        names = [DEFAULT_ROUTE] * bool(self.upstream_url) + list(self.upstreams)
        for name, caller in self.callers.items():
            for number, pattern in enumerate(caller.allow, 1):
                if not any(fnmatchcase(upstream, pattern.partition("/")[0]) for upstream in names):
                    raise StartupError(
                        f"callers.{name}.allow: item {number} matches no upstream; "
                        f"write upstream or upstream/tool, where upstream is {' or '.join(names)}"
                    )
