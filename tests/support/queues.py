"""Putting a call in a board's queue, and acting on locks as an operator does."""

import json
import subprocess

from .environment import child_environment, wait_until
from .proxies import PROXY_COMMAND


def place(call):
    """The number in the queue that the call's client was last told, or None."""
    messages = [each.get("message", "") for each in call.progress]
    numbers = [int(message.split("number ")[1].split()[0]) for message in messages if "in the queue" in message]
    return numbers[-1] if numbers else None


def enqueue(client, arguments, tool="flash", **options):
    """A call that has been told its place in the queue."""
    call = client.call(tool, arguments, progress=True, **options)
    wait_until(lambda: place(call) or call.answered, "the call to be queued")
    assert place(call), call.answer()
    return call


def images(upstream):
    """What has run, in order."""
    return [request.arguments.get("image") for request in upstream.calls]


def finish_in_turn(upstream, count, start=0):
    """Complete each task as it begins, and see that no other began beside it."""
    for index in range(start, start + count):
        task = upstream.wait_for_task(index)
        task.wait_for_poll()
        assert len(upstream.tasks) == index + 1
        task.complete(task.request.arguments.get("image", "done"))


def locks_command(proxy, *arguments):
    """Run `locks` with the settings of a proxy process. Returns its exit status and its documents."""
    command = [PROXY_COMMAND, "locks", *arguments, "--json", "--config", proxy.config_file]
    done = subprocess.run(command, env=child_environment({}), capture_output=True, text=True, check=False)
    return done.returncode, [json.loads(line) for line in done.stdout.splitlines()]
