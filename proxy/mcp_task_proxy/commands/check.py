"""`mcp-task-proxy check`: would `serve` work with these settings?"""

import asyncio
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from mcp_task_proxy.budget import Budget
from mcp_task_proxy.commands.diagnosis import adapt_command, command_with_credential, diagnose, setting
from mcp_task_proxy.commands.findings import Finding, Verdict, report
from mcp_task_proxy.commands.job_advice import job_faults, job_notes, likely_job_tools
from mcp_task_proxy.commands.listed_tools import Tool
from mcp_task_proxy.commands.lock_advice import LockAdvice, separate_boards
from mcp_task_proxy.commands.probe import Declined, Profile, SessionTaken, probe
from mcp_task_proxy.commands.tool_names import ToolNames
from mcp_task_proxy.errors import StartupError, StoreUnavailable, UpgradeBlocked
from mcp_task_proxy.metrics import Metrics
from mcp_task_proxy.observers.audit_file import open_for_append
from mcp_task_proxy.runtime.left_behind import left_behind
from mcp_task_proxy.settings import HeaderName, HeaderValue, Route, Settings, fold
from mcp_task_proxy.store import Entry, store_at
from mcp_task_proxy.translate.jobs import with_jobs
from mcp_task_proxy.translate.tools import traits
from mcp_task_proxy.upstream.failures import ClientCredentialRefused, UpstreamFailure
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.values import each_item, members

_PROBE_SECONDS = 30


def check(settings: Settings, name: str | None = None, header_lines: Sequence[str] = ()) -> int:
    settings.check_servable()
    routes = _chosen(settings.routes(), name)
    headers = _client_headers(header_lines, routes, settings)
    report("settings", Finding(Verdict.OK, []))
    if finding := separate_boards(settings.routes()):
        report("locks", finding)
    return asyncio.run(_check_all(settings, routes, headers))


async def _check_all(settings: Settings, routes: list[Route], headers: Headers) -> int:
    checks = {"store": asyncio.create_task(_check_store(settings))}
    if settings.audit_file:
        checks["audit_file"] = asyncio.create_task(asyncio.to_thread(_check_audit_file, settings.audit_file))
    for route in routes:
        subject = f"upstream {route.name}: {route.safe_url}, served at {route.path}"
        checks[subject] = asyncio.create_task(_check_upstream(route, headers, settings))
    for subject, task in checks.items():
        report(subject, await task)
    return int(any(task.result().verdict is Verdict.FAILED for task in checks.values()))


def _chosen(routes: list[Route], name: str | None) -> list[Route]:
    chosen = [route for route in routes if name is None or fold(route.name) == fold(name)]
    if not chosen:
        names = ", ".join(route.name for route in routes)
        raise StartupError(f"no upstream has that name; choose from {names}, or give a URL with --upstream")
    return chosen


def _client_headers(lines: Sequence[str], routes: list[Route], settings: Settings) -> Headers:
    """Parse the `--header` options into headers to send upstream, as a client would.

    They are refused if several upstreams are being checked, or if `serve` would not forward them either.
    """
    if not (given := read_headers(lines)):
        return {}
    if len(routes) > 1:
        names = ", ".join(route.name for route in routes)
        raise StartupError(f"--header is for one upstream: name one of {names}")
    if routes[0].headers:
        raise StartupError(f"{setting(routes[0], 'headers')} replaces the clients' credentials: leave out --header")
    if settings.requires_token and "authorization" in given:
        raise StartupError("with auth_tokens or callers, Authorization is not forwarded: leave out that --header")
    return given


def read_headers(lines: Sequence[str]) -> Headers:
    try:
        given = TypeAdapter(dict[HeaderName, HeaderValue]).validate_python(
            {name: value for name, _, value in (line.partition(":") for line in lines)}
        )
    except ValidationError:
        raise StartupError("--header should be 'Name: value' in ASCII, and not one that the proxy manages") from None
    return {name: value.get_secret_value() for name, value in given.items()}


async def _check_store(settings: Settings) -> Finding:
    try:
        store = store_at(settings.store)
        try:
            existed = await store.exists()
            await store.open()
            with suppress(UpgradeBlocked):  # an older store is no fault, since `serve` will upgrade it
                await store.write([Entry(f"check:{store.replica}", b"", ttl=0)])
            serving, risk = len(await store.alive()), await store.data_loss_risk()
            left = await left_behind(store, settings.routes(), settings.retention_seconds)
        finally:
            await store.close()
    except StartupError as error:
        return Finding(Verdict.FAILED, [str(error)])
    except StoreUnavailable as error:
        return Finding(Verdict.FAILED, [str(error), "Correct store_url, or make the store reachable and writable."])
    lines = [store.location, f"proxies using it: {serving}" if existed else "created just now"]
    notes = ([f"{risk}."] if risk else []) + [each.sentence for each in left]
    return Finding(Verdict.NOTE if notes else Verdict.OK, lines + notes)


def _check_audit_file(path: Path) -> Finding:
    try:
        os.close(open_for_append(path))
    except StartupError as error:
        return Finding(Verdict.FAILED, [str(error), "Correct audit_file, or let this user write to its folder."])
    return Finding(Verdict.OK, [str(path)])


async def _check_upstream(route: Route, client_headers: Headers, settings: Settings) -> Finding:
    try:
        upstream = Upstream(route, Metrics(), Budget(settings.max_buffered_mib))
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                return _describe(await probe(upstream, client_headers), route, settings)
        finally:
            await upstream.http.close()
    except ClientCredentialRefused as challenge:
        return _explain_challenge(challenge.answer.status, route, bool(client_headers), settings)
    except UpstreamFailure as failure:
        problem, remedy = diagnose(failure, route)
    except SessionTaken:
        problem, remedy = "it allows only one session in all, and that has been used", _one_session_remedy(route)
    except Declined as refusal:
        problem, remedy = str(refusal), f"Make sure that {setting(route, 'url')} names an MCP server, and see its log."
    except TimeoutError:
        problem, remedy = f"it did not finish answering in {_PROBE_SECONDS} s", "Look at the server's log."
    except StartupError as error:
        return Finding(Verdict.FAILED, [str(error)])
    return Finding(Verdict.FAILED, [f"{problem[0].upper()}{problem[1:].rstrip('.')}.", remedy])


def _describe(profile: Profile, route: Route, settings: Settings) -> Finding:
    on_server = [Tool(each) for each in profile.tools]
    served = [Tool(members(each)) for each in each_item(with_jobs({"tools": profile.tools}, route)["tools"])]
    names, locks = ToolNames(served, route), LockAdvice(served, route)
    # A misspelt argument name in the `lock` setting fails the check, because that lock would protect nothing.
    faults = [*job_faults(on_server, route), *names.unmatched_arguments("lock")]
    job_tools = likely_job_tools(on_server, route)
    notes = [
        *_server_notes(profile, route, has_jobs=bool(route.jobs or job_tools.starts)),
        *locks.notes(profile, job_tools),
        *names.unmatched_tools(settings.callers),
        *names.unmatched_arguments("show_arguments"),
        *job_notes(on_server, route),
    ]
    verdict = Verdict.FAILED if faults else Verdict.NOTE if notes else Verdict.OK
    return Finding(verdict, [*_server_facts(profile, route), *locks.facts(), *faults, *notes])


def _server_facts(profile: Profile, route: Route) -> Iterator[str]:
    kind = "the Tasks extension" if profile.modern else "the tasks of 2025-11-25"
    yield f"server: {profile.server or 'unnamed'}"
    yield "era: modern (MCP 2026-07-28 or later)" if profile.modern else "era: legacy (MCP 2025-11-25 or earlier)"
    yield f"protocol versions: {', '.join(profile.versions)}"
    yield f"tasks: advertised ({kind})" if profile.has_tasks else "tasks: not advertised"
    yield f"tools: {len(profile.tools)}"
    if profile.has_tasks and not profile.modern:
        yield f"tools that run as tasks: {sum(Tool(each).has_legacy_tasks for each in profile.tools)}"
    if route.jobs:
        yield f"jobs: {', '.join(route.jobs)}"


def _server_notes(profile: Profile, route: Route, *, has_jobs: bool) -> Iterator[str]:
    if profile.has_one_session:
        yield "It refused a second session, so it allows only one in all, and this check has used that up."
        yield _one_session_remedy(route)
    if not profile.has_tasks and not has_jobs:
        yield "Calls work, and slow ones are held, but without a task none survives a restart of the proxy."
        yield "For tasks, the server needs the Tasks extension. In FastMCP 4: add_extension(TasksExtension())."
    for tool in profile.tools if profile.modern else ():
        if reason := traits(tool).invalid:
            yield f"The tool {Tool(tool).name} is hidden from legacy clients: {reason}."


def _one_session_remedy(route: Route) -> str:
    return f"Restart the server. For more clients than one, run `{adapt_command(route)}` and make it the upstream."


def _explain_challenge(status: int, route: Route, credential_shown: bool, settings: Settings) -> Finding:
    own_credential = f"give the proxy a credential of its own in {setting(route, 'headers')}"
    with_credential = f"To check with a client's credential, run: {command_with_credential(route)}"
    if credential_shown:
        problem = f"It refused the credential in --header (HTTP {status})."
        return Finding(Verdict.FAILED, [problem, "Use a valid one. A value is the whole header, as in 'Bearer TOKEN'."])
    if settings.requires_token:
        tokens = "auth_tokens" if settings.auth_tokens else "callers"
        problem = f"It wants a credential (HTTP {status}), and with {tokens} no client's Authorization reaches it."
        return Finding(
            Verdict.FAILED, [problem, f"Either {own_credential}, or pass the clients' other header with --header."]
        )
    if status == 403:
        problem = "It forbids the request (HTTP 403): it wants a credential, or does not accept this address or Host."
        return Finding(Verdict.FAILED, [problem, with_credential])
    expected = "It wants a credential (HTTP 401), as expected if clients bring their own. Nothing more was checked."
    return Finding(Verdict.NOTE, [expected, with_credential, f"If the clients have none, {own_credential}."])
