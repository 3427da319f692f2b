"""The upstream, which is the judge: it knows what really ran, and when."""

import threading
import time
from collections import defaultdict

from tests.support.task_server import TaskServer


class Lab(TaskServer):
    """`flash` takes a `board`, the `seconds` that it lasts, and an `image` that names the operation."""

    def __init__(self, tokens):
        # The empty token is that of a caller who sends none.
        super().__init__(poll_interval_ms=500, tokens={token: token for token in tokens} | {"": "anonymous"})
        self.runs = defaultdict(list)
        self.overlaps = []
        self._latest = {}
        self._lock = threading.Lock()
        self.tool("flash", self._flash)

    def is_busy(self, board):
        return board in self._latest and self._latest[board].status == "working"

    def _flash(self, request):
        board, image = request.arguments["board"], request.arguments["image"]
        with self._lock:
            if self.is_busy(board):
                self.overlaps.append(f"{image} began on {board} during {self._latest[board].request.arguments}")
            task = self._latest[board] = self.create_task(request)
            self.runs[image].append(time.monotonic())
        task.obeys_cancel = False
        timer = threading.Timer(request.arguments["seconds"], task.complete, [f"flashed {image}"])
        timer.daemon = True
        timer.start()
        return task
