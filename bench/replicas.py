"""What two replicas ask of Redis while clients wait and nothing changes."""

import asyncio
from contextlib import ExitStack, closing
from pathlib import Path

from bench.client import Call, Client
from bench.contract import Wrong
from bench.crowd import Crowd, paced
from bench.report import TIMES, Row, ratio
from bench.servers import Proxy, Redis, proxied

_CLIENTS_A_SECOND = 300


async def measure(folder: Path, count: int, window: float) -> list[Row]:
    async with proxied(folder, "redis") as (first, upstream), Proxy(folder, upstream, first.redis) as second:
        idle = await _commands_a_second(first.redis, window)

        with ExitStack() as stack:
            clients = [stack.enter_context(closing(await Client.connect(first.port))) for _ in range(count)]
            streams = [client.connection.send("GET", "/mcp", client.headers) for client in clients]
            listening = await _commands_a_second(first.redis, window)
            if not all(stream.is_stream and not stream.ended.is_set() for stream in streams):
                raise Wrong("a GET stream did not stay open")

        async def move(call: Call) -> None:
            call.client.port = second.port
            await call.resume()
            await call.held()

        with closing(Crowd(first, upstream)) as crowd:
            await crowd.gather(count, _CLIENTS_A_SECOND)
            await paced(_CLIENTS_A_SECOND, move, crowd.calls)
            away = await _commands_a_second(first.redis, window)
            delivery = await crowd.deliver(f"{count} calls resumed at another replica")

    loads = {f"{count} idle GET streams": listening, f"{count} calls resumed at another replica": away}
    return [
        *(
            Row(f"Redis commands with {name}, against none", ratio(rate, idle), TIMES, must=2, aim=1)
            for name, rate in loads.items()
        ),
        Row("Redis commands from two idle replicas", idle, " a second"),
        *delivery,
    ]


async def _commands_a_second(redis: Redis, window: float) -> float:
    """Those that scripts run are included."""
    await asyncio.sleep(window / 2)  # for the last real changes to be written
    before = redis.commands()
    await asyncio.sleep(window)
    return (redis.commands() - before) / window
