"""The upstreams' hardware, which is the judge: it knows what really ran, and when."""

import json
import threading
import time
from collections import defaultdict
from dataclasses import dataclass

from tests.support.task_server import TaskServer

JOB = {
    "start": "start_flash",
    "status": "flash_status",
    "id": "job",
    "state": "state",
    "succeeded": ["done"],
    "failed": ["failed"],
    "result": "flash_result",
}


@dataclass(frozen=True)
class Flash:
    image: str
    began: float
    ends: float


class Lab(TaskServer):
    """A flash takes a `board`, the `seconds` that it lasts, and an `image` that names the operation.

    `flash` makes a task of it, `start_flash` a job, and `flash_and_wait` blocks.
    """

    def __init__(self, tokens):
        # The empty token is that of a caller who sends none.
        super().__init__(poll_interval_ms=500, tokens={token: token for token in tokens} | {"": "anonymous"})
        self.runs = defaultdict(list)
        self.overlaps = []
        self.boards = defaultdict(list)
        self._jobs = []
        self._lock = threading.Lock()
        self.tool("flash", self._as_task)
        self.tool("flash_and_wait", self._blocking)
        self.tool("start_flash", self._as_job)
        self.tool("flash_status", self._job_status)
        self.tool("flash_result", lambda request: f"flashed {self._job(request).image}")

    def is_busy(self, board):
        return any(time.monotonic() < flash.ends for flash in self.boards.get(board, ()))

    def _begin(self, request):
        board, image = request.arguments["board"], request.arguments["image"]
        with self._lock:
            if self.is_busy(board):
                self.overlaps.append(f"{image} began on {board} during {self.boards[board][-1].image}")
            now = time.monotonic()
            self.boards[board].append(flash := Flash(image, now, now + request.arguments["seconds"]))
            self.runs[image].append(now)
        return flash

    def _as_task(self, request):
        flash, task = self._begin(request), self.create_task(request)
        task.obeys_cancel = False
        timer = threading.Timer(request.arguments["seconds"], task.complete, [f"flashed {flash.image}"])
        timer.daemon = True
        timer.start()
        return task

    def _blocking(self, request):
        flash = self._begin(request)
        time.sleep(request.arguments["seconds"])
        return f"flashed {flash.image}"

    def _as_job(self, request):
        flash = self._begin(request)
        with self._lock:
            self._jobs.append(flash)
            return json.dumps({"job": f"job-{len(self._jobs) - 1}"})

    def _job_status(self, request):
        return json.dumps({"state": "running" if time.monotonic() < self._job(request).ends else "done"})

    def _job(self, request):
        return self._jobs[int(request.arguments["job"].removeprefix("job-"))]
