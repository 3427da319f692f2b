"""`mcp-task-proxy dashboard`, as a real process on a proxy's store."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import httpx
from msgspec.structs import replace

from mcp_task_proxy import Settings
from mcp_task_proxy.runtime import records
from mcp_task_proxy.store import store_at

from .environment import PATIENCE, wait_until
from .processes import Process
from .proxies import PROXY_COMMAND


class Dashboard(Process):
    def __init__(self, folder, **settings):
        super().__init__(folder, env={f"MCP_TASK_PROXY_{name.upper()}": value for name, value in settings.items()})
        self.command = [PROXY_COMMAND, "dashboard", "--port", self.port]
        self._starts = 0

    def spawn(self):
        self._starts += 1
        return super().spawn()

    def is_ready(self):
        return self.log.count("#token=") == self._starts

    @property
    def url(self):
        """The one that it printed at its latest start."""
        return re.findall(r"http://\S+#token=\S+", self.log)[-1]

    @property
    def token(self):
        return self.url.partition("#token=")[2]

    def request(self, path, method="GET", headers=None, body=None, **params):
        headers = {"authorization": f"Bearer {self.token}"} if headers is None else headers
        options = {"headers": headers, "params": params, "trust_env": False, "verify": False, "timeout": PATIENCE}
        return httpx.request(method, self.origin + path, json=body, **options)

    def calls(self, **query):
        return self.request("/api/calls", **query).raise_for_status().json()["calls"]

    def wait_for(self, **fields):
        def matching():
            return [call for call in self.calls() if fields.items() <= call.items()]

        return wait_until(matching, f"a call with {fields}", interval=0.05)[0]


def multiply_call(store_url, call_id, copies):
    """Store copies of a finished call: of `tool-1` on board 1, of `tool-2` on board 2, and so on."""

    def copy(call, number):
        tickets = [replace(call.newest, request_id=f'"copy-{number}"')]
        return replace(call, id=uuid4().hex, name=f"tool-{number}", arguments={"board": number}, tickets=tickets)

    async def write():
        store = store_at(store_url)
        call = records.read_call(await store.get(records.call_key(call_id)))
        settings = Settings()
        calls = (copy(call, number) for number in range(1, copies + 1))
        await store.write([records.call_entry(each, "", call.since, settings) for each in calls])
        await store.close()

    with ThreadPoolExecutor() as thread:  # Playwright has an event loop on this one
        thread.submit(asyncio.run, write()).result()
