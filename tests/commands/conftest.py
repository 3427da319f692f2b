import os
from typing import NamedTuple

import pytest

from mcp_task_proxy.cli import main
from tests.support.proxies import to_toml

from .calls_command import Command


class Report(NamedTuple):
    status: int
    text: str


@pytest.fixture
def check(tmp_path, capsys, monkeypatch):
    for name in [name for name in os.environ if "_PROXY" in name.upper()]:
        monkeypatch.delenv(name)

    def check(*arguments, **settings):
        settings = {"store_url": f"sqlite:///{tmp_path}/store.db"} | settings
        config = tmp_path / "config.toml"
        config.write_text("".join(f"{name} = {to_toml(value)}\n" for name, value in settings.items()))
        status = main(["check", "--config", str(config), *arguments])
        return Report(status, "".join(capsys.readouterr()))

    return check


@pytest.fixture
def store_url(request, tmp_path, start_redis):
    return start_redis().url if getattr(request, "param", "") == "redis" else f"sqlite:///{tmp_path}/state/store.db"


@pytest.fixture
def calls(store_url, capsys, monkeypatch):
    for name in [name for name in os.environ if name.startswith("MCP_TASK_PROXY_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("MCP_TASK_PROXY_STORE_URL", store_url)
    return Command(store_url, capsys)
