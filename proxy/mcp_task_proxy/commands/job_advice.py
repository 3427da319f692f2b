"""The `check` command's advice on jobs. A job shows a server's start, status and result tools as one tool.

This checks the configured jobs against the server's tools, and suggests tools that could be made into a job.
"""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from mcp_task_proxy.commands.diagnosis import setting
from mcp_task_proxy.commands.listed_tools import Tool, name_list
from mcp_task_proxy.settings import Route
from mcp_task_proxy.wire.values import member, members

_START_WORDS = {"start", "begin", "launch", "submit", "async"}
_STATUS_WORDS = {"status", "poll", "state", "progress"}
_RESULT_WORDS = {"result", "results", "log", "logs", "output"}
_CANCEL_WORDS = {"cancel", "abort", "kill", "stop"}
_JOB_WORDS = {"job", "task", "run", "operation", "handle", "ticket"}
_GENERAL_WORDS = _STATUS_WORDS | _RESULT_WORDS | _JOB_WORDS | {"get", "check", "read", "fetch", "query"}
_STARTS_A_JOB = re.compile(
    r"background\s+(job|task|process)|in\s+the\s+background"
    r"|returns?\s+(a|an|its|the)\s+\W?(job|(run|task|operation)[\s_]?id)",
    re.I,
)


def job_faults(tools: list[Tool], route: Route) -> Iterator[str]:
    """Yield a message for each tool or argument in the `jobs` settings that does not fit the server's `tools`."""
    listed = {tool.name: tool for tool in tools}
    for name, job in route.jobs.items():
        for role, tool_name in ({"start": job.start} | job.follow_up_tools).items():
            where = setting(route, f"jobs.{name}.{role}")
            if not (tool := listed.get(tool_name)):
                yield f"{where} names {tool_name}, which the server does not list. Is it misspelt?"
            elif role == "start":
                continue
            elif not tool.takes(argument := job.id_parameter_of(tool_name, tool.required_arguments)):
                required = " or ".join(tool.required_arguments) or "the argument that takes the job's id"
                remedy = f"Set id_argument to {required}."
                if role != "status":
                    remedy = f"It must take the id by the same name as {job.status}. If it cannot, leave {role} out."
                yield f"{where}: {tool_name} has no argument {argument}. {remedy}"
            elif others := [each for each in tool.required_arguments if each != argument]:
                yield f"{where}: {tool_name} also needs {' and '.join(others)}, but is given only the job's id."


def job_notes(tools: list[Tool], route: Route) -> Iterator[str]:
    for tool in tools:
        if tool.name in route.jobs and not route.job_started_by(tool.name):
            yield f"The job {tool.name} hides the server's own tool of that name."
        for job in (job for job in route.jobs.values() if job.result == tool.name):
            if (argument := job.id_parameter_of(tool.name, tool.required_arguments)) != job.id_parameter:
                yield f"{tool.name} is given the job's id as {argument}, its only required argument. Is that right?"
    if triplets := [each for each in _triplets(tools) if not route.job_started_by(each.start.name)]:
        starts = name_list([each.start for each in triplets])
        yield f"These tools seem only to start an operation, which the model must then poll: {starts}."
        yield "A lock on such a tool protects nothing, since it is freed when the tool answers. Make each one a job."
        yield "Here is a draft. Compare id, state, succeeded and failed with real answers (docs/reference/jobs.md):"
        yield from (f"    {line}" for line in _as_settings(triplets, tools, route))


class JobTools(NamedTuple):
    starts: set[str]
    followers: set[str]
    """The tools that take a job's id."""


def likely_job_tools(tools: list[Tool], route: Route) -> JobTools:
    """The names of the tools that seem to start or follow a job which the settings do not describe yet."""
    triplets = [each for each in _triplets(tools) if not route.job_started_by(each.start.name)]
    id_arguments = {_id_argument(each.status) for each in triplets}
    followers = {tool.name for tool in tools if _id_argument(tool) in id_arguments}
    return JobTools({each.start.name for each in triplets}, followers)


class _Triplet(NamedTuple):
    start: Tool
    status: Tool


def _triplets(tools: list[Tool]) -> Iterator[_Triplet]:
    """Guess, from names and descriptions, which tools start a job, and pair each with its status tool.

    If the server has no status tool, one that gives a job's output is used instead.
    """
    readers = [tool for tool in tools if _id_argument(tool)]
    statuses = _named(readers, _STATUS_WORDS) or _named(readers, _RESULT_WORDS)
    for tool in tools if statuses else ():
        status = _closest(tool, statuses)
        is_described = status.name in tool.description or _STARTS_A_JOB.search(tool.description)
        is_related = _words(tool.name) & _words(status.name) or _serves_any_job(status)
        is_named = _words(tool.name) & _START_WORDS and is_related
        if (is_described or is_named) and not (tool.is_read_only or _id_argument(tool)):
            yield _Triplet(tool, status)


def _id_argument(tool: Tool) -> str | None:
    """The tool's only required argument, if its name suggests a job's id, as `job`, `id` and `build_id` may."""
    if len(required := tool.required_arguments) != 1:
        return None
    words = _words(required[0])
    allowed = _JOB_WORDS | (_words(tool.name) if "id" in words else set())
    return required[0] if words - {"id"} <= allowed else None


def _serves_any_job(tool: Tool) -> bool:
    """Whether the tool's name says nothing of the kind of work, as with `get_status` or `job_result`."""
    return _words(tool.name) <= _GENERAL_WORDS


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z0-9]+|[A-Z]+", name)}


def _named(tools: list[Tool], words: set[str]) -> list[Tool]:
    return [tool for tool in tools if _words(tool.name) & words]


def _closest(tool: Tool, candidates: list[Tool]) -> Tool:
    def closeness(other: Tool) -> tuple[bool, int, bool]:
        return other.name in tool.description, len(_words(other.name) & _words(tool.name)), _serves_any_job(other)

    return max(candidates, key=closeness)


def _as_settings(triplets: list[_Triplet], tools: list[Tool], route: Route) -> Iterator[str]:
    if route.path == "/mcp":
        yield f"[upstreams.{route.name}]  # in place of upstream_url; it is served at /{route.name}/mcp"
        yield f"url = {json.dumps(route.safe_url)}"
    taken = {tool.name for tool in tools} | set(route.jobs)
    for triplet in triplets:
        name = "_".join(word for word in triplet.start.name.split("_") if word not in _START_WORDS)
        if not name or name in taken:
            name = triplet.start.name
        taken.add(name)
        yield f"[upstreams.{_key(route.name)}.jobs.{_key(name)}]"
        for key, value in (draft := _draft(triplet, tools)).items():
            yield f"{key} = {json.dumps(value, ensure_ascii=False)}"
            if key == "status" and "result" not in draft:
                yield '# result = "TOOL"  # Name any tool that returns the output, or the last status is the result.'


def _draft(triplet: _Triplet, tools: list[Tool]) -> dict[str, object]:
    start, status = triplet
    id_argument = _id_argument(status)
    siblings = [tool for tool in tools if tool.name != status.name and _id_argument(tool) == id_argument]
    job: dict[str, object] = {"start": start.name, "status": status.name}
    for role, words in (("result", _RESULT_WORDS), ("cancel", _CANCEL_WORDS)):
        if candidates := _named(siblings, words):
            job[role] = _closest(start, candidates).name
    has_state = "state" in members(member(status.definition.get("outputSchema"), "properties"))
    job |= {"id": id_argument, "state": "state" if has_state else "status"}
    return job | {"succeeded": ["done", "completed"], "failed": ["failed", "cancelled"]}


def _key(name: str) -> str:
    """A name as a TOML key, which needs quotes if it has a dot or the like."""
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else json.dumps(name, ensure_ascii=False)
