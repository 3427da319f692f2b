"""A legacy stdio server for `adapt` and its peer. Its task tool makes no task, and blocks."""

import sys
from collections import Counter

from msgspec import json

from bench.contract import LEGACY, QUICK_TOOL, TASK_TOOL, tool_result

LEDGER_TOOL = "ledger"
"""Answers with how often each key has run since it was last called, and ends every call that is blocked."""


def main() -> None:
    runs: Counter[str] = Counter()
    blocked = []

    def answer(request: dict, result: dict) -> None:
        sys.stdout.buffer.write(json.encode({"jsonrpc": "2.0", "id": request["id"], "result": result}) + b"\n")

    for request in map(json.decode, sys.stdin.buffer):
        params = request.get("params") or {}
        if request["method"] == "initialize":
            about = {"name": "bench", "version": "1"}
            answer(request, {"protocolVersion": LEGACY, "capabilities": {"tools": {}}, "serverInfo": about})
        elif request["method"] == "tools/list":
            tools = [{"name": name, "inputSchema": {"type": "object"}} for name in (QUICK_TOOL, TASK_TOOL, LEDGER_TOOL)]
            answer(request, {"tools": tools})
        elif params.get("name") == LEDGER_TOOL:
            answer(request, {"content": [{"type": "text", "text": json.encode(runs).decode()}]})
            runs.clear()
            while blocked:
                call = blocked.pop()
                answer(call, tool_result(call["params"]["arguments"]))
        elif request["method"] == "tools/call":
            runs[params["arguments"]["key"]] += 1
            if params["name"] == TASK_TOOL:
                blocked.append(request)
            else:
                answer(request, tool_result(params["arguments"]))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
