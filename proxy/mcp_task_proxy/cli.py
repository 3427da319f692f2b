"""The command line."""

import os
import sys
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

from mcp_task_proxy.config import load_settings
from mcp_task_proxy.errors import StartupError, StoreUnavailable
from mcp_task_proxy.logs import printable

_PROGRAM = "mcp-task-proxy"
_EXAMPLES = f"""\
examples:
  {_PROGRAM} serve --upstream http://127.0.0.1:8000/mcp
      Serve that server at http://127.0.0.1:8080/mcp.
  {_PROGRAM} serve --config proxy.toml --max-stream-seconds 30
      The same from a file, behind a gateway that cuts responses at 30 s.
  {_PROGRAM} adapt -- python server.py
      Show a stdio server at http://127.0.0.1:8000/mcp, as one with tasks.
  {_PROGRAM} check --config proxy.toml
      Try the settings, the store and each upstream.
  {_PROGRAM} check --through https://mcp.example.com/lab/mcp
      Measure the gateway in front of a running proxy, and print its settings.
  {_PROGRAM} calls list --config proxy.toml --watch
      See what is running.
  {_PROGRAM} dashboard --config proxy.toml
      The same in a browser, with results, cancel and release.

variables:
  Every setting is also a variable: MCP_TASK_PROXY_ and its name in capitals,
  with __ between levels and commas in a list.
      MCP_TASK_PROXY_AUTH_TOKENS=first-token,second-token
      MCP_TASK_PROXY_UPSTREAMS__LAB__URL=https://lab.example.com/mcp
  Flags beat variables, which beat the file. docs/reference/configuration.md
  lists every setting, and docs/guide.md says where to start."""


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        status = _run(options)
        sys.stdout.flush()
        return status
    except (StartupError, StoreUnavailable) as error:
        print(f"{_PROGRAM}: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as under `| head`. Output is redirected, or Python's flush at exit would fail too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _run(options: Namespace) -> int:
    """Run the chosen command, and return its exit status.

    Each command is imported only when it is chosen, so that `serve` does not load the others' libraries.
    """
    if options.command == "calls":
        return _run_action(options)
    if options.command == "locks":
        return _run_lock_action(options)
    if options.command == "adapt":
        from mcp_task_proxy.commands.adapt import adapt

        return adapt(options)
    if options.command == "dashboard":
        from mcp_task_proxy.commands.dashboard import dashboard

        return dashboard(load_settings(options.config), options.host, options.port)
    if options.command == "check" and options.through is not None:
        from mcp_task_proxy.commands.through import check_through

        return check_through(options.through, options.header, options.wait)

    read_settings = partial(
        load_settings,
        options.config,
        host=options.host,
        port=options.port,
        upstream_url=options.upstream,
        max_stream_seconds=options.max_stream_seconds,
        client_deadline_seconds=options.client_deadline_seconds,
    )
    settings = read_settings()
    if options.command == "check":
        from mcp_task_proxy.commands.check import check

        return check(settings, options.name, options.header)

    from mcp_task_proxy.commands.serve import serve

    return serve(settings, read_settings)


def _run_action(options: Namespace) -> int:
    from mcp_task_proxy.admin.filters import Filter
    from mcp_task_proxy.commands import calls

    settings = load_settings(options.config)
    if options.action == "list":
        wanted = Filter(state=options.state, caller=options.caller, arguments=tuple(options.argument))
        return calls.list_calls(settings, wanted, as_json=options.json, watch=options.watch, limit=options.limit)
    if options.action == "show":
        return calls.show(settings, options.id, as_json=options.json, watch=options.watch)
    if options.action == "release":
        return calls.release(settings, options.id, as_json=options.json)
    return calls.cancel(settings, options.id, as_json=options.json, wait=options.wait)


def _run_lock_action(options: Namespace) -> int:
    from mcp_task_proxy.commands import locks

    settings = load_settings(options.config)
    if options.action == "list":
        return locks.list_locks(settings, as_json=options.json)
    if options.action == "hold":
        return locks.hold(settings, options.values, options.reason, options.upstream, as_json=options.json)
    return locks.release(settings, options.values, options.upstream, force=options.force, as_json=options.json)


def _parser() -> ArgumentParser:
    config = ArgumentParser(add_help=False)
    config.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of settings")
    settings = ArgumentParser(add_help=False, parents=[config])
    settings.add_argument("--upstream", metavar="URL", help="the MCP server to serve at /mcp")
    settings.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    settings.add_argument("--port", help="the port to listen on (default: 8080)")
    settings.add_argument(
        "--max-stream-seconds",
        metavar="SECONDS",
        help="your gateway's limit on a whole response; each ends cleanly before it (default: learned from cuts)",
    )
    settings.add_argument(
        "--client-deadline-seconds",
        metavar="SECONDS",
        help="your client's limit on a call; just before it, the client is told to call again",
    )

    parser = ArgumentParser(
        prog=_PROGRAM,
        description="Lets unmodified MCP clients use servers that answer with tasks.",
        epilog=_EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"{_PROGRAM} {version(_PROGRAM)}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser(
        "serve",
        parents=[settings],
        help="run the proxy",
        description="Run the proxy. SIGTERM drains and stops it, and SIGHUP reloads its settings.",
        epilog=_EXAMPLES,
        formatter_class=RawDescriptionHelpFormatter,
    )

    _add_adapt_options(
        commands.add_parser(
            "adapt",
            help="show a stdio server, or one whose tools block, as a server with tasks",
            usage="%(prog)s [options] -- COMMAND...\n       %(prog)s [options] --url URL",
            description="Show any MCP server as one with tasks, for `serve` to use as its upstream. Its calls then "
            "survive a restart of the proxy. SIGTERM and Ctrl-C wait for running calls; a second signal does not.",
            epilog="Of the variables, it uses MCP_TASK_PROXY_ with AUTH_TOKENS, ALLOWED_HOSTS, ALLOWED_ORIGINS, "
            "LOG_LEVEL and LOG_FORMAT. It needs a token on any address but loopback.",
        )
    )

    check = commands.add_parser("check", parents=[settings], help="try the settings, the store and each upstream")
    check.add_argument("name", nargs="?", metavar="NAME", help="the upstream to try (default: all)")
    check.add_argument(
        "--header",
        action="append",
        default=[],
        metavar="'NAME: VALUE'",
        help="a header to send as a client would, such as its credential; may be repeated",
    )
    check.add_argument(
        "--through",
        metavar="URL",
        help="instead, measure the gateway at the URL by which clients reach a running proxy",
    )
    check.add_argument(
        "--wait",
        type=_seconds,
        default=330,
        metavar="SECONDS",
        help="the longest timeout that --through looks for (default: %(default)s)",
    )

    in_store = ArgumentParser(add_help=False, parents=[config])
    in_store.add_argument("--json", action="store_true", help="print JSON, one document to a line")
    _add_actions(commands.add_parser("calls", help="see, cancel and release the calls in the store"), in_store)
    _add_lock_actions(commands.add_parser("locks", help="see who has each board, and hold or release one"), in_store)

    dashboard = commands.add_parser(
        "dashboard",
        parents=[config],
        help="watch the calls in the store from a browser",
        description="Serve a page of the store's calls. Whoever has the printed URL can read, cancel and release.",
    )
    dashboard.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    dashboard.add_argument(
        "--port", type=_port, default=8081, help="the port to listen on, or 0 for any (default: %(default)s)"
    )
    return parser


def _add_adapt_options(adapt: ArgumentParser) -> None:
    adapt.add_argument("server", nargs=REMAINDER, metavar="COMMAND", help="a stdio server's program and arguments")
    adapt.add_argument("--url", help="a server to connect to instead, by streamable HTTP or HTTP+SSE")
    adapt.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    adapt.add_argument("--port", type=_port, default=8000, help="the port to listen on (default: %(default)s)")
    adapt.add_argument(
        "--modern", action="store_true", help="speak 2026-07-28 to the server even if it also answers initialize"
    )
    for source in ("variable", "file"):
        adapt.add_argument(
            f"--header-{source}",
            action="append",
            default=[],
            metavar=f"NAME={source.upper()}",
            help=f"send --url a header whose value is in this {source}; may be repeated",
        )


def _add_actions(calls: ArgumentParser, every: ArgumentParser) -> None:
    one = ArgumentParser(add_help=False, parents=[every])
    one.add_argument(
        "id", metavar="ID", help="a call id or a task id, or a unique start of one; after -- if it starts with -"
    )

    actions = calls.add_subparsers(dest="action", required=True)
    listing = actions.add_parser("list", parents=[every], help="list the calls, those that need attention first")
    listing.add_argument("--watch", action="store_true", help="keep the list up to date until Ctrl-C")
    listing.add_argument("--limit", type=_count, metavar="N", help="the most to list (default: 100; all as JSON)")
    listing.add_argument("--caller", default="", metavar="NAME", help="only this caller's calls")
    listing.add_argument(
        "--state", default="", help="only calls in this state, such as running, unknown or undelivered"
    )
    listing.add_argument(
        "--argument",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="only calls with this value of an argument in show_arguments; may be repeated",
    )
    show = actions.add_parser("show", parents=[one], help="print a call and its result")
    show.add_argument("--watch", action="store_true", help="follow the call until it ends")
    cancel = actions.add_parser("cancel", parents=[one], help="cancel a call")
    cancel.add_argument(
        "--wait", type=_seconds, default=10, metavar="SECONDS", help="how long to wait for it to end (default: 10)"
    )
    actions.add_parser(
        "release",
        parents=[one],
        help="free the lock of a call whose outcome is not known",
        description="Free a lock that is held after an unknown outcome or lost contact. The operation may still be "
        "running, so first see for yourself that it has stopped.",
    )


def _add_lock_actions(locks: ArgumentParser, every: ArgumentParser) -> None:
    some = ArgumentParser(add_help=False, parents=[every])
    some.add_argument(
        "values",
        nargs="+",
        metavar="VALUE",
        help="a board, as a call would name it, or an id from the list; if a lock has several values, one board's",
    )
    some.add_argument("--upstream", metavar="NAME", help="an upstream or a lock_group, if several have locks")

    actions = locks.add_subparsers(dest="action", required=True)
    actions.add_parser("list", parents=[every], help="list who has each board, who waits, and what is out of service")
    hold = actions.add_parser("hold", parents=[some], help="take boards out of service")
    hold.add_argument("--reason", required=True, metavar="TEXT", help="what a refused caller is told")
    release = actions.add_parser(
        "release",
        parents=[some],
        help="end a hold, a reservation or a lock in doubt",
        description="End a hold, a reservation or a lock in doubt. This does not stop an operation, so first see for "
        "yourself that it has stopped.",
    )
    release.add_argument("--force", action="store_true", help="also free the board of a call that is still running")


def _count(word: str) -> int:
    if not word.isdecimal():
        raise ArgumentTypeError(f"should be a whole number, not {word!r}")
    return int(word)


def _port(word: str) -> int:
    if not word.isdecimal() or int(word) > 65535:
        raise ArgumentTypeError(f"should be a port from 0 to 65535, not {word!r}")
    return int(word)


def _seconds(word: str) -> float:
    if not word.replace(".", "", 1).isdecimal():
        raise ArgumentTypeError(f"should be a number of seconds, not {word!r}")
    return float(word)
