"""The caller that every Python driver shares. `Job` in real_clients.py says what it does.

A driver passes `run` an async context manager that connects for a job, and yields a function that makes one call.
"""

import asyncio
import json
import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from types import SimpleNamespace

FOLDER = Path(sys.argv[1])
LINGER_SECONDS = 2

# Connecting takes CPU, and some clients allow it only 5 s.
connecting = asyncio.Lock()


class Job(SimpleNamespace):
    def __init__(self, fields):
        super().__init__(**fields, outcome={"attempts": [], "progress": [], "elicitations": []})
        self.on_progress = self._record_progress if self.progress else None
        self.on_elicitation = self._answer if self.elicitation else None

    async def _record_progress(self, progress, total, message):
        self.outcome["progress"].append({"progress": progress, "message": message})

    async def _answer(self, context, params):
        from mcp.types import ElicitResult

        self.outcome["elicitations"].append(params.message)
        return ElicitResult(**self.elicitation)

    def record_error(self, error):
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        self.outcome["attempts"].append({"error": f"{type(error).__name__}: {error}"})


def as_json(result):
    return result.model_dump(mode="json", by_alias=True, exclude_none=True)


def text_result(text):
    return {"content": [{"type": "text", "text": text}]}


async def call_until_success(job, call):
    for attempt in range(job.attempts):
        await asyncio.sleep(job.pause if attempt else 0)
        try:
            result = await call()
        except Exception as error:
            job.record_error(error)
        else:
            job.outcome["attempts"].append({"result": result})
            if not result.get("isError"):
                return


async def use(job, call):
    if job.cancel_on:
        calling = asyncio.create_task(call_until_success(job, call))
        while job.arguments["board"] not in Path(job.cancel_on).read_text():
            await asyncio.sleep(0.2)
        await asyncio.sleep(1)
        calling.cancel()
        await asyncio.sleep(LINGER_SECONDS)
        return
    for _ in range(job.in_a_row):
        await asyncio.gather(*(call_until_success(job, call) for _ in range(job.at_once)))


async def perform(connect, job, index):
    async def connect_and_use():
        try:
            async with AsyncExitStack() as stack:
                async with connecting:
                    call = await stack.enter_async_context(connect(job))
                await use(job, call)
        except Exception as error:
            job.record_error(error)

    _, hung = await asyncio.wait([asyncio.create_task(connect_and_use())], timeout=job.limit)
    if hung:
        job.record_error(TimeoutError(f"still waiting after {job.limit} s"))
    (FOLDER / f"{index}.part").write_text(json.dumps(job.outcome))
    (FOLDER / f"{index}.part").rename(FOLDER / f"{index}.json")


def run(connect):
    async def main():
        jobs = map(Job, json.loads((FOLDER / "jobs.json").read_text()))
        await asyncio.gather(*(perform(connect, job, index) for index, job in enumerate(jobs)))
        os._exit(0)  # A client that hangs would not let the loop close.

    asyncio.run(main())
