"""What our own HTTP server tells a request about its connection, beyond what ASGI can."""

import asyncio
from typing import TypeAlias

HAS_HUNG_UP = "mcp_task_proxy.has_hung_up"
"""A key in a request's ASGI state, set only by our own server: a function that asks the socket if the client left."""
WATCH_RECEIPT = "mcp_task_proxy.watch_receipt"
"""A key in a request's ASGI state, set only by our own server: the function that implements `Reply.watch_receipt`."""
ON_HANG_UP = "mcp_task_proxy.on_hang_up"
"""A key in a request's ASGI state, set only by our own server: a function that registers a disconnect callback.

The function returns whether the callback could be registered.
"""

Receipt: TypeAlias = asyncio.Future[float | None]
"""A future that tells whether the client received a whole response.

Its value is None if the connection shows no sign of loss. If the connection broke, the value is the seconds between the
sending of the last byte and the break, or 0 if some bytes were still in transit.
"""
