"""A cell is one client in one scenario, on a board of its own."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass

from tests.support.environment import wait_until
from tests.support.protocol import text_of
from tests.support.real_clients import START_SECONDS, Job

from .lab import Site, route_of
from .scenarios import Scenario
from .servers import expected_text

ATTEMPTS = 8
SPARE_SECONDS = 90


@dataclass(frozen=True)
class Verdict:
    operations: list[str]
    calls: int
    fault: str | None


@dataclass(frozen=True)
class Cell:
    client: str
    scenario: Scenario
    site: Site

    @property
    def board(self):
        return f"{self.client}/{self.scenario.name}"

    @property
    def server(self):
        return self.site.servers[self.scenario.server]

    def operations(self):
        return self.server.operations(self.board)

    def job(self):
        scenario = self.scenario
        return Job(
            f"{self.site.gateway.origin}/{route_of(scenario.server)}/mcp",
            scenario.tool,
            self.server.arguments(self.board, scenario.seconds, scenario.size),
            limit=scenario.seconds + scenario.caller.get("pause", 0) + SPARE_SECONDS,
            cancel_on=str(self.server.journal) if scenario.cancel else None,
            issuer=f"{self.server.origin}/" if scenario.guarded else None,
            **{"attempts": ATTEMPTS} | scenario.caller,
        )

    def judge(self, outcome, busy_at_kill):
        """Wait for whatever still runs on the board, and compare what happened with what must."""
        with suppress(TimeoutError):
            wait_until(lambda: "started" not in self.operations(), timeout=self.scenario.seconds + 5, interval=0.5)
        operations = self.operations()
        fault = self._fault(operations, outcome.attempts)
        if not fault and self.scenario.kill and self.board not in busy_at_kill:
            fault = "the kill missed the operation"
        return Verdict(operations, len(outcome.attempts), fault)

    def _fault(self, operations, attempts):
        scenario = self.scenario
        results = [each["result"] for each in attempts if is_success(each)]
        texts = sorted(self.server.answer_in(text_of(result), self.board) for result in results)
        wanted = [expected_text(self.board, run + 1, scenario.size) for run in range(scenario.results)]
        if tuple(operations) != scenario.operations:
            return f"the server's journal has {operations}"
        if len(texts) != len(wanted):
            return f"{len(texts)} results arrived"
        # A result that a repeat joined ends with a note that says so.
        if not all(map(str.startswith, texts, wanted)):
            return "a result is not that of its run"
        if self.client in scenario.in_one_call and len(attempts) > 1:
            return f"it took {len(attempts)} calls"
        return None


def is_success(attempt):
    return "result" in attempt and not attempt["result"].get("isError")


def kill_in_mid_operation(cells):
    """Signal the proxies of these cells, and start them again. Returns the boards that were busy."""

    def busy():
        return {cell.board for cell in cells if "started" in cell.operations()}

    with suppress(TimeoutError):
        wait_until(busy, timeout=START_SECONDS, interval=0.2)
        wait_until(lambda: len(busy()) == len(cells), timeout=cells[0].scenario.seconds / 2, interval=0.2)
    time.sleep(2)
    boards = busy()
    proxies = {cell.site.proxy: cell.scenario.kill for cell in cells}
    for proxy, number in proxies.items():
        os.kill(proxy.pid, number)
    for proxy in proxies:
        proxy.wait()
        proxy.spawn()
    return boards
