"""Callers that behave as agents do: they resume, time out and repeat, at whichever replica they are routed to."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from tests.support import MODERN, OLD_REVISION, wait_until
from tests.support.calls import OWN_META
from tests.support.raw_client import RawClient

REVISIONS = ("2025-11-25", "2025-11-25", MODERN, OLD_REVISION)
HUNG_SECONDS = 45  # far longer than an operation and a fault together
# No proxy can tell whether an answer that crosses a hang-up on the wire was read, so agents read it.
CROSSING_SECONDS = 0.1
CALL_AGAIN = ("still_running", "out_of_contact", "not_started")


@dataclass
class Operation:
    arguments: dict
    started_at: float = field(default_factory=time.monotonic)
    ending: str = "hung"
    history: list = field(default_factory=list)

    @property
    def image(self):
        return self.arguments["image"]

    def was_waiting(self, since, until):
        """Whether one request of the agent's was open for all that time."""
        steps = pairwise(self.history)
        return any(step == "call" and at < since and until < next_at for (at, step, _), (next_at, _, _) in steps)

    def note(self, step, detail=""):
        self.history.append((time.monotonic(), step, detail))


class Agent:
    def __init__(self, number, random, urls, boards, tool="flash", patience=0):
        """`urls` has one for each replica. `patience` is how long a call may queue."""
        self.name = f"agent-{number}"
        self.operations = []
        self._random = random
        self._urls, self._tool, self._hung_seconds = urls, tool, HUNG_SECONDS + patience
        self._boards = boards
        token = self.name if number % 3 else None
        self._client = RawClient(urls[0], REVISIONS[number % len(REVISIONS)], token=token)
        if self._client.revision != MODERN:
            self._client.initialize()

    def run(self, until, on_unknown):
        while time.monotonic() < until:
            operation, verdict = self.flash(self._boards and self._random.choice(self._boards), until)
            if operation.ending == "unknown":
                on_unknown(operation.arguments["board"], verdict["callId"])

    def flash(self, board, until):
        """A new operation, on a board of its own if none is given."""
        image, seconds = f"{self.name}/{len(self.operations)}", self._random.uniform(0.2, 1.5 if board else 6)
        self.operations.append(operation := Operation({"board": board or image, "image": image, "seconds": seconds}))
        return operation, self._perform(operation, until)

    def _perform(self, operation, until):
        """Call until there is an answer that does not ask for another call."""
        deadline = operation.started_at + self._hung_seconds
        while time.monotonic() < deadline:
            result = self._attempt(operation, deadline)
            if result and not result.get("isError"):
                is_own = result["content"][0]["text"] == f"flashed {operation.image}"
                operation.ending = "completed" if is_own else "another's result"
                return None
            if result:
                verdict = result["_meta"][OWN_META]
                if verdict["outcome"] == "superseded":  # It has its result, with a warning that the board was used.
                    is_own = result["content"][1]["text"] == f"flashed {operation.image}"
                    operation.ending = "completed" if is_own else "another's result"
                    return None
                operation.note(verdict["outcome"], result["content"][0]["text"])
                if verdict["outcome"] not in CALL_AGAIN:
                    operation.ending = verdict["outcome"]
                    return verdict
                if verdict["outcome"] == "not_started":
                    deadline = time.monotonic() + self._hung_seconds
                    if time.monotonic() > until:
                        operation.ending = "not_started"
                        return verdict
            time.sleep(self._random.uniform(0.1, 1))
        return None

    def _attempt(self, operation, deadline):
        """One request, with its resumes. Gives its result, or None if the agent must send it again."""
        if self._random.random() < 0.3:
            deadline = time.monotonic() + self._random.uniform(0.5, 4)
        call = self._client.call(self._tool, operation.arguments, url=self._route(operation, "call"))
        while True:
            with suppress(TimeoutError):
                wait_until(lambda: call.response.ending, timeout=deadline - time.monotonic(), interval=0.05)
            timed_out = not call.response.ending
            call.response.cut_after_reading(CROSSING_SECONDS)
            if call.answered:
                operation.note("crossed" if timed_out else "answer", "" if "result" in call.answer() else call.answer())
                return call.answer().get("result")
            if timed_out or time.monotonic() > deadline:
                operation.note("timeout", call.last_event_id)
                return None
            operation.note("ended", call.response)
            refused = call.response.ending == "clean" and 400 <= call.response.status < 500
            if refused or not call.last_event_id or self._client.revision == OLD_REVISION:
                return None
            time.sleep(self._random.uniform(0.1, 0.5))
            call.resume(url=self._route(operation, "resume"))

    def _route(self, operation, step):
        number = self._random.randrange(len(self._urls))
        operation.note(step, f"at replica {number}")
        return self._urls[number]
