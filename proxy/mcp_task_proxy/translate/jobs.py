"""Rewrites tool lists and reads tool results for jobs.

A job shows clients one tool in place of a server's start tool. The proxy calls the start tool, polls the status tool,
and answers with the result.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.settings import JobSettings, Route, Selector
from mcp_task_proxy.translate.results import text_block
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.values import (
    Json,
    Object,
    array,
    boolean,
    canonical,
    each_item,
    encode,
    is_array,
    is_null,
    is_object,
    member,
    members,
    parse,
    text,
    without,
)

_WAITS = "This call waits until the job has ended, and returns its result. There is no job id to poll."
_LONGEST_EXCERPT = 1000
# Only a tool's answer of up to this many characters is searched for "no such job". A longer one is probably the job's
# own output, which could contain those words by chance.
_LONGEST_DENIAL = 300


def with_jobs(page: Object, route: Route) -> Object:
    """A page of `tools/list` in which each job's start tool is replaced by a tool that waits for the job's result.

    A server's tool that has the same name as such a replacement is left out.
    """

    def listed() -> Iterator[Json]:
        for tool in each_item(page.get("tools")):
            name = text(member(tool, "name")) or ""
            if job := route.job_started_by(name):
                yield _job_tool(members(tool), job, route.jobs[job])
            elif name not in route.jobs:
                yield tool

    return page | {"tools": array(listed())}


def _job_tool(start_tool: Object, name: str, job: JobSettings) -> Object:
    """The definition that clients see for a job, made from that of its start tool.

    The start tool's title, output schema and task support describe starting the job and not its result, so they are
    left out.
    """
    description = job.description or f"{text(start_tool.get('description')) or ''}\n\n{_WAITS}".strip()
    tool = without(start_tool, "title", "outputSchema", "execution") | {"name": name, "description": description}
    if "annotations" in tool:
        tool["annotations"] = without(members(tool["annotations"]), "title")
    return tool


def select(result: Object, selector: Selector) -> str | None:
    """The text of the value that `selector` names in a tool's result. None if it is missing or empty."""
    if isinstance(selector, re.Pattern):
        found = selector.search(_all_text(result))
        return (found and found[1] and found[1].strip()) or None
    for value in _documents(result):
        for name in selector:
            is_index = name.isdecimal() and is_array(value)
            value = next(islice(each_item(value), int(name), None), None) if is_index else member(value, name)
        if not (is_null(value) or is_object(value) or is_array(value)):
            string = text(value)
            return canonical(value) if string is None else string or None
    return None


def _documents(result: Object) -> Iterator[Json]:
    """The JSON in a tool's result. Servers put it in `structuredContent`, in a text block, or in both."""
    yield result.get("structuredContent")
    for words in _texts(result):
        with suppress(Malformed):
            yield parse(words.encode())


def _texts(result: Object) -> Iterator[str]:
    return filter(None, (text(member(block, "text")) for block in each_item(result.get("content"))))


def _all_text(result: Object) -> str:
    structured = result.get("structuredContent")
    return "\n".join(_texts(result)) or ("" if is_null(structured) else encode(structured).decode())


def is_failure(answer: Object) -> bool:
    """Whether a tool answered with a JSON-RPC error, or with a result that is marked `isError`."""
    return "error" in answer or bool(boolean(member(answer["result"], "isError")))


def excerpt(answer: Object) -> str:
    """The beginning of what a tool answered, for a message to a person or a model."""
    words = jsonrpc.error_message(answer) if "error" in answer else _all_text(members(answer["result"]))
    return words[:_LONGEST_EXCERPT] + "…" if len(words) > _LONGEST_EXCERPT else words or "(no text)"


def denies_job(answer: Object, job_id: str) -> bool:
    """Whether a tool's answer says that there is no such job. MCP has no code for that, so this goes by the words."""
    words, job = excerpt(answer), rf"(job|(?<![\w-]){re.escape(job_id)}(?![\w-]))"
    denial = rf"(unknown|no such) (\w+ )?\W?{job}|{job}(.id)?\W+(was |is )?(not found|does not exist)"
    return len(words) <= _LONGEST_DENIAL and bool(re.search(denial, words, re.IGNORECASE))


def final_result(job: JobSettings, state: str, last_status: Object, fetched: Object | None) -> Object:
    """The result of a job that has ended. `fetched` is its result tool's answer, if it has such a tool.

    Only the job's state decides `isError`, even if the result tool failed. Otherwise a model could take a job that
    succeeded for a failed one, and run it again.
    """
    has_succeeded = job.has_succeeded(state)
    if fetched is None:
        result = last_status
    elif is_failure(fetched):
        note = text_block(f"The job ended as {state}, but {job.result} gave no result: {excerpt(fetched)}")
        result = last_status | {"content": array([*each_item(last_status.get("content")), note])}
    else:
        result = members(fetched["result"])
        # For a failed job, put the status tool's last answer first. That often gives the cause of the failure, while
        # the result tool gives only a log.
        if not has_succeeded:
            blocks = [*each_item(last_status.get("content")), *each_item(result.get("content"))]
            result["content"] = array(blocks)
    return result | {"isError": not has_succeeded}
