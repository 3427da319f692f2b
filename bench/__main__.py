"""Measure the proxy against its targets. Exits with 1 if a "must" fails or an answer is wrong."""

from argparse import Namespace

from bench import (
    adapt,
    flood,
    heads,
    held,
    history,
    large,
    neighbour,
    queued,
    quick,
    reload,
    replicas,
    slow,
    twins,
    undelivered,
)
from bench.program import PAGE, Program, argument_parser, program
from bench.servers import NGINX, STORES

PARTS = [
    "quick",
    "held",
    "large",
    "flood",
    "slow",
    "undelivered",
    "reload",
    "heads",
    "neighbour",
    "replicas",
    "twins",
    "queue",
    "history",
    "adapt",
]
RELEASED = "2470b66"


def main() -> None:
    options = _options()
    with program(options) as bench:
        for part in options.only:
            _run(bench, part, options)
        if options.record and {"quick", "held"} <= set(options.only) and not bench.errors:
            from bench.plot import draw  # matplotlib is needed for nothing else

            draw(bench.rows, PAGE.with_suffix(".png"))


def _options() -> Namespace:
    installed = [name for name in quick.PEERS if name != "nginx" or NGINX]
    parser = argument_parser("bench", __doc__, list(STORES))
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    add("--peers", nargs="*", choices=installed, default=installed, help="quick: whom to compare with")
    add("--at-once", type=int, default=50, help="quick and flood: calls at once")
    add("--rounds", type=int, default=5, help="quick: rounds, after one to warm up")
    add("--seconds", type=float, default=1.5, help="quick: each server's turn in a round")
    add("--window", type=float, default=held.KEEPALIVE_SECONDS, help="held, history: seconds; replicas: half")
    add("--baseline", default=RELEASED, help="held: the commit to compare with")
    add("--scale", type=float, default=1, help="large, flood and slow: a factor on the size of each message")
    add("--budget", type=int, default=256, help="flood: max_buffered_mib")
    add("--results", type=int, default=1200, help="undelivered: results that wait for their clients")
    add("--upstreams", type=int, default=200, help="reload: TLS upstreams")
    add("--patience", type=float, default=35, help="heads: seconds to wait for a connection to be closed")
    add("--stalled", type=int, default=150, help="neighbour: polls that are never answered")
    add("--waiting", type=int, default=500, help="replicas: streams, and then calls")
    add("--twins", type=int, default=1000, help="twins: identical calls")
    add("--running", type=int, default=1000, help="adapt: calls running at once")
    add("--queued", type=int, default=1000, help="queue: calls for one board")
    add("--finished", type=int, default=100_000, help="history: finished calls in the store")
    return parser.parse_args()


def _run(bench: Program, name: str, options: Namespace) -> None:
    folder = bench.folder
    match name:
        case "quick":
            part = quick.measure(folder, options.peers, options.store, options.at_once, options.rounds, options.seconds)
            bench.run(name, part, (options.rounds + 1) * options.seconds * (len(options.peers) + 3))
        case "held":
            part = held.measure(folder, options.tasks, options.ramp, options.window, options.baseline)
            bench.run(name, part, 3 * (options.tasks / options.ramp + (held.WINDOWS + 2) * options.window))
        case "large":
            bench.run(name, large.measure(folder, options.scale))
        case "flood":
            for store in options.store:
                part = flood.measure(folder, store, options.at_once, options.scale, options.budget)
                bench.run(f"{name} on {store}", part)
        case "slow":
            bench.run(name, slow.measure(folder, options.scale))
        case "undelivered":
            for store in options.store:
                bench.run(f"{name} on {store}", undelivered.measure(folder, store, options.results))
        case "reload":
            bench.run(name, reload.measure(folder, options.upstreams))
        case "heads":
            bench.run(name, heads.measure(folder, options.patience))
        case "neighbour":
            bench.run(name, neighbour.measure(folder, options.stalled))
        case "replicas" if "redis" in options.store:
            bench.run(name, replicas.measure(folder, options.waiting, options.window / 2))
        case "adapt":
            bench.run(name, adapt.measure(folder, options.at_once, options.rounds, options.seconds, options.running))
        case "queue":
            for store in options.store:
                bench.run(f"{name} on {store}", queued.measure(folder, store, options.queued))
        case "history":
            for store in options.store:
                bench.run(f"{name} on {store}", history.measure(folder, store, options.finished, options.window))
        case "twins":
            for store in options.store:
                bench.run(f"{name} on {store}", twins.measure(folder, store, options.twins))


if __name__ == "__main__":
    main()
