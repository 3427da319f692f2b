"""A server that is a child process, with one JSON-RPC message on each line of its standard input and output.

The `mcp` SDK's stdio client is not used. It loses an answer that follows stray text on the same line or holds half a
surrogate pair, drops the unknown fields of an error, and buffers a line of any length.
"""

import asyncio
import os
import re
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from itertools import islice
from logging import INFO
from pathlib import Path
from typing import cast

from mcp_task_proxy import limits
from mcp_task_proxy.adapter import pid_file
from mcp_task_proxy.adapter.failures import InDoubt, NotStarted
from mcp_task_proxy.adapter.session import Send, Session
from mcp_task_proxy.config import PREFIX
from mcp_task_proxy.errors import Malformed
from mcp_task_proxy.logs import log
from mcp_task_proxy.wire import jsonrpc
from mcp_task_proxy.wire.values import Object, encode

_STDIN, _STDOUT, _STDERR = 0, 1, 2
_EXIT_SECONDS = 2
"""How long the child has to exit after its input closes, and again after SIGTERM."""
_LAST_OUTPUT_SECONDS = 0.5
"""How long to wait for the child's output to end after it has exited, or for it to exit after its output has ended."""
_EDGE_BYTES = 256
"""How much of each end of an unreadable line is searched for the id of the request that it answers."""
_LONGEST_ERROR_LINE = 4096
_MOST_STARTS_TRIED = 8
_MESSAGE_START = re.compile(rb'^\[|\{\s*"')
_ID = re.compile(rb'"id"\s*:\s*(\d+)')
_ANSWER = re.compile(rb'"(result|error)"\s*:')


@asynccontextmanager
async def run_command(command: Sequence[str], pid_path: Path | None, session: Session) -> AsyncIterator[Send]:
    with pid_file.locked(pid_path) as file:
        pid, child = await _start(command, session, inherited=[file.fileno()] if file else [])
        log(INFO, "server started", program=command[0], pid=pid)
        try:
            if file:
                # A failed write, as on a full disk, is ignored, since the stored pid is used only in an error message.
                with suppress(OSError):
                    os.write(file.fileno(), b"%d\n" % pid)
            yield child.send
        finally:
            await child.stop()


async def _start(command: Sequence[str], session: Session, inherited: list[int]) -> tuple[int, "_Child"]:
    # The adapter's own environment variables may hold its secret tokens, so the child does not inherit them.
    environment = {name: value for name, value in os.environ.items() if not name.upper().startswith(PREFIX)}
    try:
        # In a session of its own, the child is out of reach of the terminal's Ctrl-C.
        process, child = await asyncio.get_running_loop().subprocess_exec(
            lambda: _Child(session), *command, env=environment, start_new_session=True, pass_fds=inherited
        )
    except OSError as error:
        is_whole_line = isinstance(error, FileNotFoundError) and " " in command[0]
        hint = "; no shell is used, so give the program and each argument as separate words" if is_whole_line else ""
        raise NotStarted(f"cannot run {command[0]!r}: {error.strerror}{hint}") from error
    return process.get_pid(), child


class _Child(asyncio.SubprocessProtocol):
    def __init__(self, session: Session) -> None:
        self._session = session
        self._loop = asyncio.get_running_loop()
        self._exited: asyncio.Future[None] = self._loop.create_future()
        self._output_ended = False
        self._line = bytearray()
        self._line_is_cut = False
        self._error_line = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._process = cast(asyncio.SubprocessTransport, transport)
        self._input = cast(asyncio.WriteTransport, self._process.get_pipe_transport(_STDIN))

    def send(self, message: Object) -> None:
        if self._input.is_closing():
            raise NotStarted("the server has closed its standard input")
        if self._input.get_write_buffer_size() > limits.REQUEST_BYTES:
            raise NotStarted("the server is not reading its standard input")
        # Each message must be one line, but a client's JSON is passed on as written and may have line breaks. They are
        # safe to remove, since JSON allows them only as whitespace.
        self._input.write(encode(message).translate(None, b"\r\n") + b"\n")

    async def stop(self) -> None:
        """Close the child's input, and then signal its process group, which also holds the programs that it started."""
        try:
            self._input.close()
            await asyncio.wait((self._exited,), timeout=_EXIT_SECONDS)
            deadline = self._loop.time() + _EXIT_SECONDS
            self._signal_group(signal.SIGTERM)
            while self._signal_group(0) and self._loop.time() < deadline:
                await asyncio.sleep(0.02)
        finally:
            self._signal_group(signal.SIGKILL)
            await asyncio.wait((self._exited,), timeout=_EXIT_SECONDS)
            self._process.close()

    def _signal_group(self, number: int) -> bool:
        """Send a signal to the child's process group. Returns whether the group still has a process."""
        try:
            os.killpg(self._process.get_pid(), number)
        except (ProcessLookupError, PermissionError):
            return False
        return True

    def process_exited(self) -> None:
        self._exited.set_result(None)
        self._loop.call_later(0 if self._output_ended else _LAST_OUTPUT_SECONDS, self._close_session)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd != _STDIN:
            self.pipe_data_received(fd, b"\n")  # The last line may lack its line break.
        if fd == _STDOUT:
            self._output_ended = True
            self._loop.call_later(0 if self._exited.done() else _LAST_OUTPUT_SECONDS, self._close_session)

    def _close_session(self) -> None:
        status = self._process.get_returncode()
        if status is None:
            self._session.close("the server closed its standard output")
        elif status < 0:
            self._session.close(f"the server was killed by signal {-status}")
        else:
            self._session.close(f"the server exited with status {status}")

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == _STDERR:
            *lines, unfinished = re.split(rb"[\r\n]", self._error_line + data)
            self._error_line = unfinished[:_LONGEST_ERROR_LINE]
            for line in lines:
                _log_text("stderr", line)
            return
        *line_ends, unfinished = data.split(b"\n")
        for line_end in line_ends:
            self._extend_line(line_end)
            self._end_line()
        self._extend_line(unfinished)

    def _extend_line(self, data: bytes) -> None:
        self._line += data
        if self._line_is_cut or len(self._line) > limits.UPSTREAM_MESSAGE_BYTES:
            self._line, self._line_is_cut = _edges(self._line), True

    def _end_line(self) -> None:
        line, is_cut = self._line, self._line_is_cut
        self._line, self._line_is_cut = bytearray(), False
        if is_cut:
            self._give_up_on(line, f"it is larger than the limit of {limits.UPSTREAM_MESSAGE_BYTES // limits.MIB} MiB")
            return
        # Text that was printed with no line break, such as "Erasing...", shares its line with the next message. So try
        # each place in the line where a message could start.
        for start in islice(_MESSAGE_START.finditer(line), _MOST_STARTS_TRIED):
            with suppress(Malformed):
                for message in jsonrpc.decode_from_upstream(line[start.start() :]):
                    self._session.receive(message)
                _log_text("stdout", line[: start.start()])
                return
        self._give_up_on(line, "it is not valid JSON-RPC")

    def _give_up_on(self, line: bytearray, problem: str) -> None:
        """Log an unreadable line. If it was meant as an answer, end that request, which would else wait forever."""
        _log_text("stdout", line)
        edges = _edges(line)
        if b'"jsonrpc"' in edges and _ANSWER.search(edges):
            for request_id in _ID.findall(edges):
                self._session.fail(int(request_id), InDoubt(f"the server's answer cannot be read: {problem}"))


def _edges(line: bytearray) -> bytearray:
    return line if len(line) <= 2 * _EDGE_BYTES else line[:_EDGE_BYTES] + line[-_EDGE_BYTES:]


def _log_text(stream: str, line: bytes | bytearray) -> None:
    if words := line[:_LONGEST_ERROR_LINE].decode(errors="replace").rstrip():
        log(INFO, f"server {stream}", line=words)
