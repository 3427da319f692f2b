"""`mcp-task-proxy check`: would `serve` work with these settings?"""

import asyncio
import os
from collections.abc import Sequence
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from mcp_task_proxy.budget import Budget
from mcp_task_proxy.commands.diagnosis import command_with_credential, diagnose, setting
from mcp_task_proxy.commands.probe import Declined, Profile, probe
from mcp_task_proxy.commands.tool_names import ToolNames
from mcp_task_proxy.errors import StartupError, StoreUnavailable, UpgradeBlocked
from mcp_task_proxy.logs import printable
from mcp_task_proxy.metrics import Metrics
from mcp_task_proxy.observers.audit_file import open_for_append
from mcp_task_proxy.settings import HeaderName, HeaderValue, Route, Settings, fold
from mcp_task_proxy.store import Entry, store_at
from mcp_task_proxy.translate import legacy_tasks
from mcp_task_proxy.translate.tools import TaskSupport, traits
from mcp_task_proxy.upstream.failures import Challenged, UpstreamFailure
from mcp_task_proxy.upstream.server import Upstream
from mcp_task_proxy.wire.headers import Headers
from mcp_task_proxy.wire.values import text

_PROBE_SECONDS = 30
_LONGEST_LINE = 500


class Verdict(StrEnum):
    OK = "ok"
    NOTE = "note"
    """It may well work, but not as the operator probably expects."""
    FAILED = "FAILED"


class Finding(NamedTuple):
    verdict: Verdict
    lines: list[str]


def check(settings: Settings, name: str | None = None, header_lines: Sequence[str] = ()) -> int:
    settings.check_servable()
    routes = _chosen(settings.routes(), name)
    headers = _client_headers(header_lines, routes, settings)
    _report("settings", Finding(Verdict.OK, []))
    return asyncio.run(_check_all(settings, routes, headers))


async def _check_all(settings: Settings, routes: list[Route], headers: Headers) -> int:
    checks = {"store": asyncio.create_task(_check_store(settings.store))}
    if settings.audit_file:
        checks["audit_file"] = asyncio.create_task(asyncio.to_thread(_check_audit_file, settings.audit_file))
    for route in routes:
        subject = f"upstream {route.name}: {route.safe_url}, served at {route.path}"
        checks[subject] = asyncio.create_task(_check_upstream(route, headers, settings))
    for subject, task in checks.items():
        _report(subject, await task)
    return int(any(task.result().verdict is Verdict.FAILED for task in checks.values()))


def _report(subject: str, finding: Finding) -> None:
    print(f"{finding.verdict:8}{printable(subject)}", flush=True)
    for line in finding.lines:
        print(f"{'':8}{printable(line[:_LONGEST_LINE])}", flush=True)


def _chosen(routes: list[Route], name: str | None) -> list[Route]:
    chosen = [route for route in routes if name is None or fold(route.name) == fold(name)]
    if not chosen:
        names = ", ".join(route.name for route in routes)
        raise StartupError(f"no upstream has that name; choose from {names}, or give a URL with --upstream")
    return chosen


def _client_headers(lines: Sequence[str], routes: list[Route], settings: Settings) -> Headers:
    """Only what `serve` would forward too, and only to a server that the operator means it for."""
    if not lines:
        return {}
    try:
        given = TypeAdapter(dict[HeaderName, HeaderValue]).validate_python(
            {name: value for name, _, value in (line.partition(":") for line in lines)}
        )
    except ValidationError:
        raise StartupError("--header should be 'Name: value' in ASCII, and not one that the proxy manages") from None
    if len(routes) > 1:
        names = ", ".join(route.name for route in routes)
        raise StartupError(f"--header is for one upstream: name one of {names}")
    if routes[0].headers:
        raise StartupError(f"{setting(routes[0], 'headers')} replaces the clients' credentials: leave out --header")
    if settings.requires_token and "authorization" in given:
        raise StartupError("with auth_tokens or callers, Authorization is not forwarded: leave out that --header")
    return {name: value.get_secret_value() for name, value in given.items()}


async def _check_store(url: str) -> Finding:
    try:
        store = store_at(url)
        try:
            existed = await store.exists()
            await store.open()
            with suppress(UpgradeBlocked):  # `serve` upgrades it
                await store.write([Entry(f"check:{store.replica}", b"", ttl=0)])
            serving, risk = len(await store.alive()), await store.data_loss_risk()
        finally:
            await store.close()
    except StartupError as error:
        return Finding(Verdict.FAILED, [str(error)])
    except StoreUnavailable as error:
        return Finding(Verdict.FAILED, [str(error), "Correct store_url, or make the store reachable and writable."])
    lines = [store.location, f"proxies using it: {serving}" if existed else "created just now"]
    return Finding(Verdict.NOTE, [*lines, f"{risk}."]) if risk else Finding(Verdict.OK, lines)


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
    except Challenged as challenge:
        return _explain_challenge(challenge.answer.status, route, bool(client_headers), settings)
    except UpstreamFailure as failure:
        problem, remedy = diagnose(failure, route)
    except Declined as refusal:
        problem, remedy = str(refusal), f"Make sure that {setting(route, 'url')} names an MCP server, and see its log."
    except TimeoutError:
        problem, remedy = f"it did not finish answering in {_PROBE_SECONDS} s", "Look at the server's log."
    except StartupError as error:
        return Finding(Verdict.FAILED, [str(error)])
    return Finding(Verdict.FAILED, [f"{problem[0].upper()}{problem[1:].rstrip('.')}.", remedy])


def _describe(profile: Profile, route: Route, settings: Settings) -> Finding:
    kind = "the Tasks extension" if profile.modern else "the tasks of 2025-11-25"
    facts = {
        "server": profile.server or "unnamed",
        "era": "modern" if profile.modern else "legacy",
        "protocol versions": ", ".join(profile.versions),
        "tasks": f"advertised ({kind})" if profile.has_tasks else "not advertised",
        "tools": len(profile.tools),
    }
    notes = []
    if not profile.has_tasks:
        notes.append("Calls work, and slow ones are held, but without a task none survives a restart of the proxy.")
        notes.append("For tasks, the server needs the Tasks extension. In FastMCP 4: add_extension(TasksExtension()).")
    elif not profile.modern:
        offered = sum(legacy_tasks.traits(tool).task_support is not TaskSupport.FORBIDDEN for tool in profile.tools)
        facts["tools that run as tasks"] = offered
    for tool in profile.tools if profile.modern else ():
        if reason := traits(tool).invalid:
            notes.append(f"The tool {text(tool.get('name'))} is hidden from legacy clients: {reason}.")
    names = ToolNames(profile.tools, route)
    faults = list(names.unmatched_arguments("lock"))  # it would protect nothing
    notes += [*names.locks_that_never_meet(), *names.unmatched_tools(settings.callers)]
    notes += names.unmatched_arguments("show_arguments")
    verdict = Verdict.FAILED if faults else Verdict.NOTE if notes else Verdict.OK
    return Finding(verdict, [f"{key}: {each}" for key, each in facts.items()] + faults + notes)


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
