"""A store with many finished calls. Listing them, watching them and a stray cancel must cost what they do with few."""

import asyncio
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from secrets import token_hex
from statistics import median
from typing import NamedTuple

from msgspec import json
from msgspec.structs import replace

from bench.client import Client
from bench.connection import Connection
from bench.contract import TASK_TOOL, Wrong
from bench.report import KIB, MIB, TIMES, Row, ratio
from bench.servers import STORES, Proxy, Server, proxied
from mcp_task_proxy import Settings
from mcp_task_proxy.core.record import Call
from mcp_task_proxy.runtime import records
from mcp_task_proxy.store import Entry, store_at

_RETENTION_SECONDS = 3600
_ENTRIES_PER_WRITE = 1000
_LISTINGS = 3
_CANCELS = 20
# The command reports its own peak memory, since the figure that `wait4` gives includes this process's from the fork.
_LIST_PROGRAM = "from mcp_task_proxy.cli import main; main(['calls', 'list']); print(open('/proc/self/status').read())"
_SEARCH = "key%3Dold-7"


class _Costs(NamedTuple):
    list_seconds: float
    list_memory: float
    page_share: float
    page_memory: float
    search_seconds: float
    searched_page_share: float
    cancel_seconds: float
    cancel_wait: float


async def measure(folder: Path, store: str, count: int, window: float) -> list[Row]:
    hundredth = max(count // 100, 10)
    few, many = [await _costs(folder, store, each, window) for each in (hundredth, count)]
    label = f"{count:,} finished on {STORES[store]}"
    compared = {
        "CPU for `calls list`": (many.list_seconds, few.list_seconds),
        "memory for `calls list`": (many.list_memory, few.list_memory),
        "CPU for an open page": (many.page_share, few.page_share),
        "CPU for an open page with a search": (many.searched_page_share, few.searched_page_share),
        "memory for an open page": (many.page_memory, few.page_memory),
        "CPU for a stray cancel": (many.cancel_seconds, few.cancel_seconds),
    }
    return [
        *(
            Row(f"{label}: {name}, against {hundredth:,}", ratio(*pair), TIMES, must=2)
            for name, pair in compared.items()
        ),
        Row(f"{label}: CPU for `calls list`", many.list_seconds, " s"),
        Row(f"{label}: memory for `calls list`", many.list_memory / MIB, " MiB"),
        Row(f"{label}: share of one core for an open page", many.page_share * 100, "%"),
        Row(f"{label}: CPU for a new search", many.search_seconds, " s"),
        Row(f"{label}: slowest stray cancel", many.cancel_wait, " s"),
    ]


async def _costs(folder: Path, store: str, count: int, window: float) -> _Costs:
    async with proxied(folder, store, retention_seconds=_RETENTION_SECONDS, show_arguments="key") as (proxy, upstream):
        with closing(await Client.connect(proxy.port)) as client:
            call = client.call(TASK_TOOL, hint=0.1)
            await call.held()
            await upstream.control("finish")
            await call.check()
            # A running proxy would take the copies in as news, and still have them in memory at the cancel.
            await proxy.terminate()
            await _multiply(proxy, count)
            await proxy.start()
            listings = [_list(proxy, count) for _ in range(_LISTINGS)]
            page = await _watch(proxy, count, window)
            await client.reconnect()
            return _Costs(*map(median, zip(*listings, strict=True)), *page, *await _cancel(proxy, client))


async def _multiply(proxy: Proxy, count: int) -> None:
    """Copy the store's one call, with its result, as further requests of the same session."""
    store = store_at(proxy.redis.url if proxy.redis else f"sqlite:///{proxy.folder}/mcp-task-proxy/store.db")
    settings = Settings(retention_seconds=_RETENTION_SECONDS)
    (entry,) = await store.read(await store.find(records.ALL_CALLS))
    original = records.read_call(entry)
    result = await store.get(records.result_key(original.id))

    def copy(number: int) -> Iterator[Entry]:
        tickets = [replace(original.newest, request_id=f'"old-{number}"')]
        call: Call = replace(original, id=token_hex(8), tickets=tickets, arguments={"key": f"old-{number}"})
        yield records.call_entry(call, "", time.time(), settings)
        yield result._replace(key=records.result_key(call.id))

    for start in range(1, count, _ENTRIES_PER_WRITE):
        numbers = range(start, min(start + _ENTRIES_PER_WRITE, count))
        await store.write([entry for number in numbers for entry in copy(number)])
    await store.close()


def _list(proxy: Proxy, count: int) -> tuple[float, float]:
    """The CPU seconds and the peak memory of one `calls list`."""
    command, pipe = [sys.executable, "-c", _LIST_PROGRAM], subprocess.PIPE
    with subprocess.Popen(command, env=proxy.environment, stdout=pipe, stderr=subprocess.DEVNULL, text=True) as child:
        printed = child.stdout.read()
        _, _, usage = os.wait4(child.pid, 0)
    left_out = re.search(r"(\d+) more", printed)
    if printed.count(" completed ") + (int(left_out[1]) if left_out else 0) != count:
        raise Wrong(f"`calls list` does not account for {count} calls: {printed[-200:]}")
    return usage.ru_utime + usage.ru_stime, int(re.search(r"VmHWM:\s*(\d+) kB", printed)[1]) * KIB


async def _watch(proxy: Proxy, count: int, window: float) -> tuple[float, float, float, float]:
    """Ask a dashboard for its table once a second, as its page does: first with no filter, and then with a search."""
    dashboard = Server(proxy.folder, "dashboard")
    dashboard.command, dashboard.environment = (
        [*proxy.program, "dashboard", "--port", dashboard.port],
        proxy.environment,
    )

    def cpu_seconds() -> float:
        return dashboard.cpu_seconds() + (proxy.redis.cpu_seconds() if proxy.redis else 0)

    async def table(search: str) -> dict:
        token = re.search(r"#token=(\S+)", dashboard.log.read_text())[1]
        with closing(await Connection.open(dashboard.port)) as connection:
            response = await connection.fetch(
                "GET", f"/api/calls?search={search}", f"authorization: Bearer {token}\r\n"
            )
        return json.decode(response.body)

    async def share_of_a_core(search: str, matching: int) -> float:
        before, seconds = cpu_seconds(), max(round(window), 1)
        for _ in range(seconds):
            await asyncio.sleep(1)
            if (found := (await table(search))["matching"]) != matching:
                raise Wrong(f"the page found {found} calls, and not {matching}")
        return (cpu_seconds() - before) / seconds

    async with dashboard:
        await table("")
        share, memory = await share_of_a_core("", count), dashboard.peak_memory()
        before = cpu_seconds()
        while (await table(_SEARCH))["scanning"]:
            await asyncio.sleep(1)
        return share, memory, cpu_seconds() - before, await share_of_a_core(_SEARCH, 1)


async def _cancel(proxy: Proxy, client: Client) -> tuple[float, float]:
    """The proxy's CPU seconds for a cancel that names no request, and the longest that one takes to be accepted."""
    before, waits = proxy.cpu_seconds(), []
    for number in range(_CANCELS):
        began = time.monotonic()
        await client.notify("notifications/cancelled", {"requestId": f"stray-{number}"})
        waits.append(time.monotonic() - began)
    return (proxy.cpu_seconds() - before) / _CANCELS, max(waits)
