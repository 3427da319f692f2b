"""Stop the proxy with SIGTERM while it holds calls, start it on the same store, and deliver them all."""

import asyncio
from contextlib import closing
from pathlib import Path
from time import monotonic

from bench.client import Call
from bench.crowd import Crowd, paced
from bench.program import argument_parser, program
from bench.report import Row
from bench.servers import STORES, proxied

_RESUMES_A_SECOND = 1000


async def measure(folder: Path, store: str, tasks: int, ramp: float) -> list[Row]:
    label = f"SIGTERM with {tasks:,} held on {STORES[store]}"
    async with proxied(folder, store) as (proxy, upstream):
        with closing(Crowd(proxy, upstream)) as crowd:
            await crowd.gather(tasks, ramp)
            proxy.announce(f"{label}: stopping")
            streams = [call.response for call in crowd.calls if not call.response.ended.is_set()]
            signalled_at = monotonic()
            status = await proxy.terminate()
            exited_at = monotonic()
            await asyncio.gather(*(stream.ended.wait() for stream in streams))

            await proxy.start()
            serving_at = monotonic()
            proxy.announce(f"{label}: resuming")
            await paced(_RESUMES_A_SECOND, _resume, crowd.calls)
            resumed_at = monotonic()
            clean = sum(stream.complete for stream in streams)
            return [
                Row(f"{label}: streams ended cleanly", clean, must=tasks, at_least=True),
                Row(f"{label}: exit status", status % 256, must=0),  # death by a signal is negative
                Row(f"{label}: time to exit", exited_at - signalled_at, " s"),
                Row(f"{label}: time to serve again", serving_at - exited_at, " s"),
                Row(f"{label}: time to resume all, at {_RESUMES_A_SECOND:,} a second", resumed_at - serving_at, " s"),
                *await crowd.deliver(label),
            ]


async def _resume(call: Call) -> None:
    await call.resume()
    await call.held()


def main() -> None:
    options = argument_parser("bench.restart", __doc__, ["sqlite"]).parse_args()
    with program(options) as bench:
        for store in options.store:
            part = measure(bench.folder, store, options.tasks, options.ramp)
            bench.run(f"restart on {store}", part, options.tasks / options.ramp)


if __name__ == "__main__":
    main()
