"""A start, a status, a result and a cancel tool, added to a scripted server of either era."""

import json

from .environment import wait_until
from .protocol import text_result

FLASH_JOB = {
    "start": "start_flash",
    "status": "flash_status",
    "result": "flash_result",
    "cancel": "abort_flash",
    "id": "job.id",
    "id_argument": "job_id",
    "state": "status",
    "succeeded": ["done"],
    "failed": ["failed", "aborted"],
    "message": "step",
}


def json_result(document):
    return text_result(json.dumps(document), structuredContent=document)


def takes(**types):
    properties = {name: {"type": kind} for name, kind in types.items()}
    return {"type": "object", "properties": properties, "required": list(types)}


class Job:
    """Stays `running` until the test says otherwise."""

    def __init__(self, job_id, arguments):
        self.id = job_id
        self.arguments = arguments
        self.state = "running"
        self.step = "Erasing"
        self.log = ""
        self.polls = 0
        self.result_reads = 0

    def finish(self, log="flashed", state="done"):
        self.log, self.state = log, state

    def wait_for_poll(self, count=1):
        """Wait for `count` more polls."""
        target = self.polls + count
        wait_until(lambda: self.polls >= target, f"a poll of {self.id}")


class JobTools:
    """The tools of `FLASH_JOB`. Ids are a counter, and reading a result drains it, as on real servers."""

    def __init__(self, server):
        self.server = server
        self.started = []
        self._known = {}
        server.tool(
            "start_flash",
            self.start,
            description="Start a flash.",
            inputSchema=takes(board="string", image="string"),
            outputSchema=takes(job="object"),
        )
        for name, action in (
            ("flash_status", self._status),
            ("flash_result", self._result),
            ("abort_flash", self._abort),
        ):
            server.tool(name, self._for_job(action), inputSchema=takes(job_id="string"))

    def upstreams(self, **settings):
        """The proxy's `upstreams`, which serve the job `flash` at `proxy.url_of("lab")`."""
        return {"lab": {"url": self.server.url, "jobs": {"flash": FLASH_JOB}, **settings}}

    def wait_for_job(self, index=0):
        return wait_until(lambda: self.started[index:], f"job {index}")[0]

    def forget_all(self):
        """Do as a restart does: no job is known, and the ids begin again."""
        self._known = {}

    def start(self, request):
        job = Job(f"job-{len(self._known) + 1:04}", request.arguments)
        self._known[job.id] = job
        self.started.append(job)
        return json_result({"job": {"id": job.id}})

    def _for_job(self, action):
        def handler(request):
            job_id = request.arguments["job_id"]
            job = self._known.get(job_id)
            return action(job) if job else text_result(f"unknown flash job {job_id!r}", isError=True)

        return handler

    def _status(self, job):
        report = json_result({"status": job.state, "step": job.step})
        job.polls += 1
        return report

    def _result(self, job):
        log, job.log = job.log, ""
        job.result_reads += 1
        return text_result(log)

    def _abort(self, job):
        job.finish("", "aborted")
        return "Aborting"
