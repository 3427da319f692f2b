"""The generated part of docs/reference/compatibility.md."""

import re

from tests.support.environment import ROOT
from tests.support.real_clients import REAL_CLIENTS

from .scenarios import ALL, CONTROLS, DELIVERY, EDGES, ON_EACH_SERVER

PAGE = ROOT / "docs/reference/compatibility.md"


def describe(verdict):
    if verdict is None:
        return ""
    if verdict.fault:
        return f"**Fails:** {verdict.fault}"
    if verdict.operations == ["cancelled"]:
        return "cancelled"
    runs = len(verdict.operations)
    return ("once" if runs == 1 else f"{runs} runs") + (f", {verdict.calls} calls" if verdict.calls > runs else "")


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def render(verdicts):
    """Each table by its name, from the verdicts by client and scenario name."""

    def cell(client, scenario):
        return describe(verdicts.get((client, scenario.name)))

    def title(client):
        return REAL_CLIENTS[client].title

    def by_client(scenarios):
        rows = [[title(client), *(cell(client, each) for each in scenarios)] for client in ALL]
        return table(["Client", *(each.title for each in scenarios)], rows)

    clients = ON_EACH_SERVER[0].clients
    servers = [[each.title, *(cell(client, each) for client in clients)] for each in ON_EACH_SERVER]
    edges = [[each.title, title(client), cell(client, each)] for each in EDGES for client in each.clients]
    return {
        "delivery": by_client(DELIVERY),
        "controls": by_client(CONTROLS),
        "servers": table(["Server and tool", *map(title, clients)], servers),
        "edges": table(["Case", "Client", "Ran"], edges),
    }


def write_page(verdicts):
    tables = render(verdicts)
    marked = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(marked.sub(lambda found: f"{found[1]}{tables[found[2]]}\n{found[3]}", PAGE.read_text()))
