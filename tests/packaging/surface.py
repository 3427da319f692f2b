"""The names that users rely on: settings, flags, routes, metrics, log events and JSON fields.

    python -m tests.packaging.surface                    fail if a name of any release is gone from this checkout
    python -m tests.packaging.surface --record COMMIT    add that release's names to `released/`

They are read from the running program. Log events, many of which take a fault to provoke, are those that
the manual lists and the source spells out.
"""

import ast
import asyncio
import json
import re
import subprocess
import sys
from argparse import ArgumentParser
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from prometheus_client.parser import text_string_to_metric_families

from bench.client import Client, proxy_facts
from bench.connection import get
from bench.contract import TASK_TOOL
from bench.servers import ROOT, Proxy, proxied, unpack

RELEASED = Path(__file__).with_name("released")

_MCP_PATHS = ["/mcp", "/mcp/", "/lab/mcp", "/lab/mcp/"]
_OAUTH_DOCUMENTS = ["oauth-protected-resource", "oauth-authorization-server", "openid-configuration"]
_PATHS = [*_MCP_PATHS, "/healthz", "/readyz", "/metrics", "/no-such-route"]
_PATHS += [f"/.well-known/{document}{path}" for document in _OAUTH_DOCUMENTS for path in ["", *_MCP_PATHS]]

_DESCRIBE = """
import contextlib, io, json, re
from mcp_task_proxy.cli import main
from mcp_task_proxy.settings import Settings

def flags(*command):
    with contextlib.redirect_stdout(io.StringIO()) as page, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    usage = page.getvalue().partition("\\n\\n")[0]
    yield from (" ".join([*command, flag]) for flag in re.findall(r"--[a-z-]+", usage))
    for names in re.findall(r"{(.*)}\\s+\\.\\.\\.", usage):
        for name in names.split(","):
            yield " ".join([*command, name])
            yield from flags(*command, name)

print(json.dumps([list(flags()), Settings.model_json_schema()]))
"""


def read(checkout):
    """{kind: names}"""
    with TemporaryDirectory() as folder:
        surface = asyncio.run(_observe(Path(folder), checkout))
    events, fields = _logging(checkout)
    surface["log events"] = events
    surface["log fields"] |= fields
    return {kind: sorted(names) for kind, names in sorted(surface.items())}


def gone(surface):
    """The names that any release had, and that `surface` lacks."""
    releases = [json.loads(file.read_text()) for file in RELEASED.glob("*.json")]
    released = {(kind, name) for release in releases for kind, names in release.items() for name in names}
    return [f"{kind}: {name}" for kind, name in sorted(released) if name not in surface[kind]]


async def _observe(folder, checkout):
    async with (
        proxied(folder, source=checkout, log_format="json", log_level="debug") as (proxy, upstream),
        Proxy(folder, upstream, source=checkout, upstreams__lab__url=upstream.url) as with_two,
    ):
        flags, schema = _output(proxy, sys.executable, "-c", _DESCRIBE)
        facts, printed = await _make_calls(proxy, upstream)
        return {
            "flags": flags,
            "settings": set(_settings(schema, schema["$defs"])),
            "routes": [path for path in _PATHS if (await get(with_two.port, path)).status != 404],
            "metrics": set(_metrics((await get(proxy.port, "/metrics")).body.decode())),
            "fields of _meta": facts,
            "fields of calls --json": printed,
            "log fields": {field for line in proxy.log.read_text().splitlines() for field in json.loads(line)},
        }


async def _make_calls(proxy, upstream):
    """One call is cancelled, and one is cut and repeated."""

    def calls(action, *more):
        document = _output(proxy, *proxy.program, "calls", action, "--json", *more)
        return {f"{action}: {field}" for field in (document[0] if action == "list" else document)}

    with closing(await Client.connect(proxy.port)) as client:
        cancelled = client.call(TASK_TOOL, statusMessage="erasing")
        await cancelled.held()
        printed = calls("cancel", "--", f"{0:032x}")
        facts = set(proxy_facts(await cancelled.result()))

        cut = client.call(TASK_TOOL)
        await cut.held()
        await client.reconnect()
        printed |= calls("list")
        await (repeat := cut.repeat()).held()
        await upstream.control("finish")
        facts |= set(proxy_facts(await repeat.check()))
        return facts, printed | calls("show", "--", f"{1:032x}")


def _output(proxy, *command):
    done = subprocess.run(command, env=proxy.environment, capture_output=True, text=True)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def _settings(schema, definitions, path=""):
    """Each name, and each value of those that take one of a few words."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    yield from (f"{path} = {word}" for word in schema.get("enum", []))
    for choice in schema.get("anyOf", []):
        yield from _settings(choice, definitions, path)
    if isinstance(entry := schema.get("additionalProperties"), dict):
        yield from _settings(entry, definitions, f"{path}.*")
    for name, member in schema.get("properties", {}).items():
        yield (inner := f"{path}.{name}".removeprefix("."))
        yield from _settings(member, definitions, inner)


def _metrics(page):
    for family in text_string_to_metric_families(page):
        if not family.name.startswith("process_"):  # which of these there are depends on the system
            for sample in family.samples:
                labels = ",".join(f"{name}={value}" for name, value in sorted(sample.labels.items()))
                yield f"{family.type} {sample.name}{{{labels}}}"


def _logging(checkout):
    """The events, and the fields that are passed beside one."""
    manual = "".join(page.read_text() for page in sorted((checkout / "docs").rglob("*.md")))
    section = re.search(r"^## Logs$(.*?)^## ", manual, re.DOTALL | re.MULTILINE)
    table = "".join(re.sub(r"\(.*?\)", "", line) for line in section[1].splitlines() if line.startswith("|"))
    listed = set(re.findall(r"`(.*?)`", table))
    nodes = [node for file in (checkout / "proxy").rglob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    calls = [node for node in nodes if isinstance(node, ast.Call) and listed.intersection(_texts(node.args))]
    fields = {keyword.arg for call in calls for keyword in call.keywords} - {None, "exc_info"}
    return listed.intersection(_texts(nodes)), fields


def _texts(nodes) -> Iterator[str]:
    return (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))


if __name__ == "__main__":
    parser = ArgumentParser(description="Fail if a released setting, flag, route, metric, event or field is gone.")
    parser.add_argument("--record", metavar="COMMIT", help="record the names of the release at this commit")
    if commit := parser.parse_args().record:
        with TemporaryDirectory() as scratch:
            names = read(unpack(Path(scratch), commit))
        (RELEASED / f"{commit}.json").write_text(json.dumps(names, indent=2) + "\n")
    else:
        sys.exit("\n".join(f"gone from the {each}" for each in gone(read(ROOT))) or 0)
