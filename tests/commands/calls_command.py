"""`mcp-task-proxy calls`, run in the test's own process."""

import json
from typing import NamedTuple

import pytest

from mcp_task_proxy.cli import main
from tests.support import wait_until


class Output(NamedTuple):
    status: int
    text: str
    errors: str


class Command:
    """The command, run in this process, with nothing configured but the store."""

    def __init__(self, store_url, capsys):
        self.store_url = store_url
        self._capsys = capsys

    def __call__(self, *arguments):
        self._capsys.readouterr()
        return Output(main(["calls", *arguments]), *self._capsys.readouterr())

    def json(self, *arguments):
        output = self(*arguments, "--json")
        assert output.status == 0, output
        return json.loads(output.text)

    def wait_for(self, **fields):
        def matching():
            return [call for call in self.json("list") if fields.items() <= call.items()]

        return wait_until(matching, f"a call with {fields}", interval=0.05)[0]


both_stores = pytest.mark.parametrize("store_url", ["sqlite", "redis"], indirect=True)
