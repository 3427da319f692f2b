"""Runs jobs. A job is work that a server offers as start, status and result tools, made to look like one task."""

import asyncio
import re
from typing import Protocol

from cachetools import LRUCache
from msgspec import Raw
from msgspec.structs import replace

from mcp_task_proxy.core.access import Caller
from mcp_task_proxy.core.record import JOB_SUFFIX
from mcp_task_proxy.offload import offload
from mcp_task_proxy.settings import JobSettings
from mcp_task_proxy.translate import jobs
from mcp_task_proxy.translate.tools import Traits
from mcp_task_proxy.upstream.driver import Driver, Link, Outgoing, Started
from mcp_task_proxy.upstream.failures import HttpAnswer, Unanswered, reading_answer
from mcp_task_proxy.upstream.responses import Answer
from mcp_task_proxy.wire import tasks
from mcp_task_proxy.wire.tasks import Task
from mcp_task_proxy.wire.values import Object, members, size, without

_LONGEST_ID = 1024
_LONGEST_MESSAGE = 500
_STARTS_SECONDS = 1
_STATUSES_KEPT = 64
_TRY_LATER = (429, 502, 503, 504)
_INTEGER = re.compile(r"-?(0|[1-9][0-9]*)")


class ToolDriver(Driver, Protocol):
    """A `Driver` that can also call the tools that give a started job's status or result, or cancel the job."""

    async def traits_of(self, link: Link, tool: str, *, fresh: bool = False) -> Traits | None:
        """What the proxy needs from the tool's definition, as `tools/list` shows it to this call's caller."""

    async def call_tool(self, link: Link, tool: str, arguments: Object) -> Answer:
        """Call `tool` without asking for a task, using the credentials in `link`, and wait for its answer."""


class JobDriver:
    """Makes a job (work that a server offers as separate start, status and result tools) look like an MCP task.

    The job's id serves as the task's id. The tool calls go through `carrier`, the upstream's modern or legacy driver.
    """

    def __init__(self, carrier: ToolDriver) -> None:
        self.name = carrier.name + JOB_SUFFIX
        self.upstream = carrier.upstream
        self._carrier = carrier
        self._last_settings: dict[str, JobSettings] = {}
        """The latest settings of each job, by name. They are kept so that a job removed by a reload can finish."""
        self._starts: set[asyncio.Future[None]] = set()
        """One future for each call of a start tool that has not been answered yet."""
        self._final_statuses: LRUCache[str, Object] = LRUCache(_STATUSES_KEPT)
        """By call id, a job's final status that was read by a poll made only to test a client's credentials.

        It is kept for the next real poll, because some servers give a job's output only once.
        """

    async def traits(self, tool: str, caller: Caller, outgoing: Outgoing, *, patience: float = 0) -> Traits | None:
        return await self._carrier.traits(self._job(tool).start, caller, outgoing, patience=patience)

    async def start(self, link: Link, outgoing: Outgoing) -> Started:
        job, request = self._job(link.call.name), outgoing.request
        params = without(request.params, "task") | {"name": job.start}
        outgoing = replace(outgoing, request=replace(request, params=params), starts_job=True)
        self._starts.add(answered := asyncio.get_running_loop().create_future())
        try:
            started = await self._carrier.start(link, outgoing)
        finally:
            self._starts.discard(answered)
            answered.set_result(None)
        answer = started.answer
        if jobs.is_failure(answer.body) or tasks.result_type(answer.result) == "input_required":
            return Started(answer)
        job_id = jobs.select(answer.result, job.id)
        if job_id is None or len(job_id) > _LONGEST_ID:
            raise Unanswered(
                f"no job id was found in the answer of {job.start}, which was: {jobs.excerpt(answer.body)}"
            )
        return Started(answer, Task(job_id, "working"))

    async def watch(self, link: Link) -> Task | None:
        call, job = link.call, self._job(link.call.name)
        with reading_answer():
            kept = None if link.is_trial else self._final_statuses.pop(call.id, None)
            status = kept or await self._call(link, job, job.status)
            if not (report := await offload(size(status), _read_status, job, call.task_id, status)):
                return None
            state, message = report
            if job.has_ended(state) and not link.is_trial:
                return await self._ending(link, job, state, message, members(status["result"]))
        if job.has_ended(state) and not call.outcome:
            self._final_statuses.setdefault(call.id, status)
        elif call.cancelled_at and not job.cancel:
            message = f"{message} (it goes on, since the job has no cancel tool)"
        return Task(call.task_id, "working", message)

    async def answer(self, link: Link, answers: Object) -> bool:
        """Always returns False, meaning that no answers were taken: a job asks no questions once it has started."""
        return False

    async def cancel(self, link: Link) -> bool:
        """Call the job's cancel tool, if it has one. Returns False only if that tool reports a failure.

        True does not mean that the job has stopped. Only a later poll of its state shows that.
        """
        job = self._job(link.call.name)
        with reading_answer():
            return not job.cancel or not jobs.is_failure(await self._call(link, job, job.cancel))

    async def accepts(self, link: Link) -> bool:
        return await self._carrier.accepts(link)

    def _job(self, name: str) -> JobSettings:
        self._last_settings |= self.upstream.route.jobs
        if name not in self._last_settings:
            raise Unanswered(f"upstreams.{self.upstream.route.name}.jobs.{name} is no longer in the proxy's settings")
        return self._last_settings[name]

    async def _call(self, link: Link, job: JobSettings, tool: str) -> Object:
        """Call the job's status or cancel tool with the job's id, and return the answer's body."""
        job_id = link.call.task_id
        # The tool's schema matters only for an id that could be sent as a number.
        traits = await self._carrier.traits_of(link, tool) if _INTEGER.fullmatch(job_id) else None
        return await self._call_with(link, tool, _id_argument(job, tool, job_id, traits))

    async def _call_with(self, link: Link, tool: str, arguments: Object) -> Object:
        answer = await self._carrier.call_tool(link, tool, arguments)
        if answer.status in _TRY_LATER:  # A gateway's error, even in JSON-RPC, must not pass for the tool's answer.
            problem = f"{tool} got HTTP {answer.status}: {jobs.excerpt(answer.body)}"
            raise Unanswered(problem, HttpAnswer(answer.status, answer.headers))
        if tasks.result_type(answer.result) != "complete":
            raise Unanswered(f"{tool} answered with a task or a question, and a job's tools must answer plainly")
        return answer.body

    async def _fetch_result(self, link: Link, job: JobSettings, tool: str) -> Object:
        job_id, traits = link.call.task_id, await self._carrier.traits_of(link, tool)
        sent = _id_argument(job, tool, job_id, traits)
        fetched = await self._call_with(link, tool, sent)
        # If the server had not listed the result tool, the proxy had to guess the name and type of its job id argument.
        # The call is repeated only if a new listing proves that guess wrong, since reading a result may drain it.
        if traits is None and jobs.is_failure(fetched):
            corrected = _id_argument(job, tool, job_id, await self._carrier.traits_of(link, tool, fresh=True))
            if corrected != sent:
                return await self._call_with(link, tool, corrected)
        return fetched

    async def _ending(self, link: Link, job: JobSettings, state: str, message: str, status: Object) -> Task:
        if self._starts:
            # A restarted server may have reused this job's id for a new job, and then this final status is the new
            # job's. So wait briefly for any start tool that is being called. If one returns the same id, the proxy ends
            # this older call before it can take the new job's result.
            await asyncio.wait(self._starts, timeout=_STARTS_SECONDS)
        if link.call.cancel_sent and job.cancel and not job.has_succeeded(state):
            return Task(link.call.task_id, "cancelled", message)
        fetched = await self._fetch_result(link, job, job.result) if job.result else None
        result = jobs.final_result(job, state, status, fetched)
        return Task(link.call.task_id, "completed", message, body={"result": result})


def _id_argument(job: JobSettings, tool: str, job_id: str, traits: Traits | None) -> Object:
    """The argument that gives a job's id to one of its tools. The id is a number if the tool's schema asks for one."""
    traits = traits or Traits()
    name = job.id_parameter_of(tool, traits.required_arguments)
    as_number = _INTEGER.fullmatch(job_id) and name in traits.number_arguments
    return {name: Raw(job_id) if as_number else job_id}


def _read_status(job: JobSettings, job_id: str, status: Object) -> tuple[str, str] | None:
    """The job's state, and the message to show as its progress. None if the server says that it has no such job.

    Raises `Unanswered` if the answer says neither.
    """
    result = members(status.get("result"))
    state = jobs.select(result, job.state)
    is_working = state is not None and not job.has_ended(state)
    if not is_working and jobs.denies_job(status, job_id):
        return None
    if state is None:
        problem = f"no state was found in the answer of {job.status}, which was: {jobs.excerpt(status)}"
        # HTTP status 200 tells the polling code that the server itself answered, and not a gateway in front of it.
        raise Unanswered(problem, HttpAnswer(200, {}))
    message = jobs.select(result, job.message) if job.message else None
    return state, (message or state)[:_LONGEST_MESSAGE]
