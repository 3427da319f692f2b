"""The store, which keeps data across restarts: expiring entries in SQLite or Redis, behind one interface."""

from importlib.util import find_spec
from pathlib import Path

from mcp_task_proxy.errors import StartupError
from mcp_task_proxy.store.base import Changes, Entry, Health, Heartbeat, Store
from mcp_task_proxy.store.sqlite import SqliteStore

__all__ = ["Changes", "Entry", "Health", "Heartbeat", "Store", "store_at"]


def store_at(url: str, *, verify: bool = True) -> Store:
    """The store that `url` names, not yet opened. With `verify`, opening reads a whole SQLite file to find damage."""
    if url.startswith("sqlite:///") and (path := url.removeprefix("sqlite:///")):
        return SqliteStore(Path(path), verify=verify)
    if url.startswith(("redis://", "rediss://")):
        if find_spec("redis") is None:
            raise StartupError("A Redis store needs the `redis` extra: pip install 'mcp-task-proxy[redis]'")
        from mcp_task_proxy.store.redis import RedisStore

        return RedisStore(url)
    # The URL is not quoted back: it may hold a password.
    raise StartupError(
        "store_url must be sqlite:///relative/path, sqlite:////absolute/path, redis://host or rediss://host"
    )
