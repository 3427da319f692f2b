import pytest

from tests.support import MODERN, wait_until
from tests.support.adapters import Adapter
from tests.support.raw_client import RawClient

IN_DOUBT = "mcp-task-proxy/inDoubt"
CAN_ANSWER = {"elicitation": {}}


class TaskClient(RawClient):
    """A modern client that takes tasks, as the proxy is."""

    def __init__(self, url, capabilities=None, **options):
        super().__init__(url, MODERN, capabilities=capabilities, tasks=True, **options)

    def start(self, tool, **arguments):
        """Call a tool that is slow or asks, and return its task's id."""
        handle = self.call(tool, arguments).result()
        assert handle["resultType"] == "task", handle
        return handle["taskId"]

    def task(self, task_id):
        return self.request("tasks/get", {"taskId": task_id}).result()

    def task_when(self, task_id, condition):
        return wait_until(lambda: condition(task := self.task(task_id)) and task, "the task to change", interval=0.1)

    def settled(self, task_id):
        """The task, once it has ended or has a question."""
        return self.task_when(task_id, lambda task: task["status"] != "working")

    def cancel(self, task_id):
        self.request("tasks/cancel", {"taskId": task_id}).result()

    def accept(self, task):
        responses = {key: {"action": "accept", "content": {"confirm": True}} for key in task["inputRequests"]}
        self.request("tasks/update", {"taskId": task["taskId"], "inputResponses": responses}).result()

    def outcome(self, tool, **arguments):
        """The `result` or `error` of a call, whether or not it became a task."""
        answer = self.call(tool, arguments).answer()
        return self.settled(answer["result"]["taskId"]) if "taskId" in answer.get("result", {}) else answer

    def text(self, tool, **arguments):
        return self.outcome(tool, **arguments)["result"]["content"][0]["text"]


@pytest.fixture
def start_adapter(launch):
    return lambda *args, **options: launch(Adapter, *args, **options).wait_until_ready()


@pytest.fixture(scope="session")
def adapter(tmp_path_factory):
    """One adapter for the tests that leave it as they found it, with no call running."""
    process = Adapter(tmp_path_factory.mktemp("Adapter")).spawn()
    try:
        yield process.wait_until_ready()
    finally:
        process.kill()


@pytest.fixture
def task_client(cleanup):
    def task_client(server, *args, **options):
        client = TaskClient(server.url, *args, **options)
        cleanup.callback(client.close)
        return client

    return task_client
