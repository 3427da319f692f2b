"""A legacy stdio server with blocking tools, written by hand so that it can misbehave and starts in an instant.

It appends each message that it receives, and each step of a flash, to `journal.jsonl` in its working directory.
"""

import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

tools = {}
cancels = {}
replies = {}
question_ids = itertools.count()
output = threading.Lock()


def note(**entry):
    with open("journal.jsonl", "a") as journal:
        journal.write(json.dumps(entry | {"pid": os.getpid()}) + "\n")


def write(data):
    with output:
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()


def send(**message):
    write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")


def text(words):
    return {"result": {"content": [{"type": "text", "text": words}]}}


def tool(function):
    tools[function.__name__] = function
    return function


@tool
def echo(request, **arguments):
    return text(json.dumps(arguments))


@tool
def flash(request, board="b1", seconds=None, on_cancel="confirm"):
    """Runs for `seconds`, or until the file `<board>.done` exists. `on_cancel` is confirm, vanish or ignore."""
    note(board=board, state="started")
    token, deadline = request["params"]["_meta"]["progressToken"], time.monotonic() + (seconds or 600)
    progress = {"progressToken": token, "progress": 2, "total": 5, "message": f"writing {board}"}
    send(method="notifications/progress", params=progress)
    while time.monotonic() < deadline and not Path(f"{board}.done").exists():
        if cancels[request["id"]].is_set() and on_cancel != "ignore":
            note(board=board, state="stopped")
            return {"error": {"code": -32800, "message": "Stopped"}} if on_cancel == "confirm" else None
        time.sleep(0.02)
    note(board=board, state="finished")
    return text(f"Flashed {board}")


@tool
def erase(request, board="b1"):
    schema = {"type": "object", "properties": {"confirm": {"type": "boolean"}}}
    question_id = next(question_ids)
    replies[question_id] = queue.Queue()
    send(id=question_id, method="elicitation/create", params={"message": f"Erase {board}?", "requestedSchema": schema})
    return text(replies[question_id].get()["result"]["action"])


@tool
def emit(request, line, padding=0):
    """Writes `line` as Latin-1, with the request's id in place of $ID and so many dots in place of $PADDING."""
    write(line.replace("$ID", str(request["id"])).replace("$PADDING", "." * padding).encode("latin-1") + b"\n")


@tool
def complain(request, words):
    print(words, file=sys.stderr, flush=True)
    return text("complained")


@tool
def notify(request, method, params):
    send(method=method, params=params)
    return text("notified")


@tool
def variable(request, name):
    return text(os.environ.get(name, "unset"))


@tool
def start_helper(request):
    """Starts a program that ignores SIGTERM and holds this server's standard output open."""
    program = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); time.sleep(120)"
    return text(str(subprocess.Popen([sys.executable, "-c", program]).pid))


@tool
def crash(request, **arguments):
    os.kill(os.getpid(), signal.SIGKILL)


RESULTS = {
    "initialize": {
        "protocolVersion": "2025-06-18",
        "capabilities": {"tools": {"listChanged": True}, "resources": {"subscribe": True}, "prompts": {}},
        "serverInfo": {"name": "bench", "version": "1.0"},
        "instructions": "Mind the cable.",
    },
    "tools/list": {"tools": [{"name": name, "inputSchema": {"type": "object"}, "x-vendor": 1} for name in tools]},
    "prompts/get": {"messages": [{"role": "user", "content": {"type": "text", "text": "Check the board."}}]},
    "resources/read": {"contents": [{"uri": "board://b1", "text": "idle"}]},
    "resources/subscribe": {},
    "resources/unsubscribe": {},
}


def call(request):
    params = request["params"]
    unknown = {"error": {"code": -32602, "message": "Unknown tool"}}
    body = tools[params["name"]](request, **params.get("arguments", {})) if params["name"] in tools else unknown
    if body:
        send(id=request["id"], **body)


def main():
    if Path("unplugged").exists():
        sys.exit("no serial port")
    for line in sys.stdin:
        message = json.loads(line)
        note(received=message)
        method = message.get("method")
        if method is None:
            replies[message["id"]].put(message)
        elif method == "notifications/cancelled":
            cancels.get(message["params"]["requestId"], threading.Event()).set()
        elif method == "tools/call":
            cancels[message["id"]] = threading.Event()
            threading.Thread(target=call, args=[message], daemon=True).start()
        elif method in RESULTS:
            send(id=message["id"], result=RESULTS[method])
        elif "id" in message:
            send(id=message["id"], error={"code": -32601, "message": "Method not found"})
    while Path("lingers").exists():  # As a server does that finishes its work after its input has closed.
        time.sleep(0.02)


if __name__ == "__main__":
    main()
