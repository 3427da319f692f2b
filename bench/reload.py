"""SIGHUP to a proxy with many TLS upstreams, for which it loads certificates again. None of them is ever called."""

import asyncio
import shutil
import signal
from pathlib import Path
from tempfile import mkdtemp
from time import monotonic

import certifi

from bench.contract import LOOPBACK
from bench.large import PAUSE
from bench.pulse import Pulse
from bench.report import Row
from bench.servers import proxied


async def measure(folder: Path, count: int) -> list[Row]:
    shared = {f"upstreams__lab{number}__url": f"https://{LOOPBACK}:9/{number}" for number in range(count)}
    bundles = Path(mkdtemp(prefix="bundles-", dir=folder))
    own = {f"upstreams__lab{n}__ca_bundle": shutil.copy(certifi.where(), bundles / f"{n}.pem") for n in range(count)}
    return [
        *await _reload(folder, f"A reload with {count} TLS upstreams", shared),
        *await _reload(folder, f"A reload with {count} TLS upstreams that each have a ca_bundle", shared | own),
    ]


async def _reload(folder: Path, label: str, settings: dict) -> list[Row]:
    async with proxied(folder, **settings) as (proxy, _), Pulse(proxy.port) as pulse:
        began = monotonic()
        proxy.process.send_signal(signal.SIGHUP)
        while "settings reloaded" not in proxy.log.read_text():
            await asyncio.sleep(0.05)
        seconds = monotonic() - began
    return [Row(f"{label}: longest pause", pulse.longest, **PAUSE), Row(f"{label}: time to take effect", seconds, " s")]
