"""An MCP client that hides nothing and does nothing unasked."""

import itertools
import json
import socket
import threading
import time
from contextlib import suppress

import httpx

from .environment import PATIENCE, wait_until
from .protocol import (
    CLIENT_CAPABILITIES,
    CLIENT_INFO,
    MODERN,
    PROTOCOL_VERSION,
    TASKS,
    routing_headers,
    text_of,
)
from .sse import EventReader
from .threaded_server import hang_up

INFO = {"name": "raw-client", "version": "1.0"}


class Response:
    """One HTTP response, read in the background on a connection of its own."""

    def __init__(self, request):
        self.request = request
        self.started_at = time.monotonic()
        self.ended_at = None
        self.ending = None
        self.received = bytearray()
        self._head = None
        self._socket = None
        self._reader = EventReader()
        self._settled = threading.Event()
        request.extensions["trace"] = self._trace
        threading.Thread(target=self._read, daemon=True).start()
        self._settled.wait(PATIENCE)

    def __repr__(self):
        status = self._head and self._head.status_code
        return f"<Response {status}, {self.ending or 'open'}: {self.received[-500:]!r}>"

    @property
    def status(self):
        return self._wait_for_head().status_code

    @property
    def headers(self):
        return self._wait_for_head().headers

    @property
    def is_stream(self):
        return self.headers.get("content-type", "").startswith("text/event-stream")

    @property
    def events(self):
        return self._reader.events

    @property
    def comments(self):
        return self._reader.comments

    @property
    def body(self):
        self.wait_for_end()
        return bytes(self.received)

    def json(self):
        return json.loads(self.body)

    @property
    def messages(self):
        """The JSON-RPC messages that have arrived whole so far."""
        if self.ending == "clean" and self.received and "json" in self.headers.get("content-type", ""):
            body = self.json()
            return body if isinstance(body, list) else [body]
        return [event.message for event in self.events if event.data]

    def wait_for_end(self, timeout=PATIENCE):
        """How the response ended: "clean", "cut" or "refused"."""
        return wait_until(lambda: self.ending, "the response to end", timeout=timeout)

    def cut(self):
        if self._socket:
            hang_up(self._socket)
        self.wait_for_end()

    def cut_after_reading(self, seconds):
        """Hang up, but still take what the server sends before it can know."""
        if self._socket:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
                self.wait_for_end(seconds)
        self.cut()

    def _wait_for_head(self):
        wait_until(lambda: self._head or self.ending, "response headers")
        assert self._head, f"No response came: the connection was {self.ending}"
        return self._head

    def _trace(self, step, details):
        if step == "connection.connect_tcp.complete":
            self._socket = details["return_value"].get_extra_info("socket")
        elif step == "http11.send_request_body.complete":
            self._settled.set()

    def _read(self):
        ending = "cut"
        try:
            # A bare transport adds no headers and keeps no cookies. Plain HTTP needs no CA bundle loaded.
            with httpx.HTTPTransport(verify=False) as transport:
                self._head = transport.handle_request(self.request)
                for chunk in self._head.iter_bytes():
                    self.received += chunk
                    if self.is_stream:
                        self._reader.feed(chunk)
            ending = "clean"
        except httpx.ConnectError:
            ending = "refused"
        except httpx.TransportError:
            pass
        finally:
            self.ended_at = time.monotonic()
            self.ending = ending
            self._settled.set()


class Call:
    """One request, across all the responses that carry it. Waiting resumes a stream that ended early."""

    def __init__(self, client, request_id, response):
        self.client = client
        self.id = request_id
        self.responses = [response]

    @property
    def response(self):
        return self.responses[-1]

    @property
    def events(self):
        return [event for response in self.responses for event in response.events]

    @property
    def messages(self):
        return [message for response in self.responses for message in response.messages]

    @property
    def last_event_id(self):
        return next((event.id for event in reversed(self.events) if event.id), None)

    @property
    def progress(self):
        return [message["params"] for message in self.received("notifications/progress")]

    @property
    def answered(self):
        return any(map(is_answer, self.messages))

    def received(self, method):
        return [message for message in self.messages if message.get("method") == method]

    def wait_for_event_id(self):
        return self.follow_until(lambda: self.last_event_id, "an event id")

    def wait_for(self, method, index=0):
        """A request or notification from the server."""
        return self.follow_until(lambda: self.received(method)[index:], method)[0]

    def answer(self, timeout=PATIENCE):
        """The whole JSON-RPC response."""
        return self.follow_until(lambda: list(filter(is_answer, self.messages)), "an answer", timeout)[-1]

    def result(self, timeout=PATIENCE):
        answer = self.answer(timeout)
        assert "result" in answer, answer
        return answer["result"]

    def error(self, timeout=PATIENCE):
        answer = self.answer(timeout)
        assert "error" in answer, answer
        return answer["error"]

    def text(self, timeout=PATIENCE):
        return text_of(self.result(timeout))

    def cut(self):
        self.response.cut()

    def resume(self, **options):
        self.responses.append(self.client.get(self.last_event_id, **options))
        return self.response

    def cancel(self, reason=None, **options):
        params = {"requestId": self.id} | ({"reason": reason} if reason else {})
        return self.client.notify("notifications/cancelled", params, **options)

    def follow_until(self, condition, what="the condition", timeout=PATIENCE):
        def step():
            ending = self.response.ending
            if (value := condition()) or not ending:
                return value
            refused = ending == "clean" and 400 <= self.response.status < 500
            resumable = self.last_event_id and not self.answered and not refused
            assert resumable, f"The call ended without {what}: {self.response}"
            self.resume()
            return None

        return wait_until(step, what, timeout=timeout, interval=0.02)


def is_answer(message):
    return "result" in message or "error" in message


class RawClient:
    """Sending methods take `url` and `headers` for that request alone. A header set to None is left out."""

    def __init__(self, url, revision="2025-11-25", *, capabilities=None, tasks=False, token=None, headers=()):
        self.url = url
        self.revision = revision
        self.capabilities = (capabilities or {}) | ({"extensions": {TASKS: {}}} if tasks else {})
        self.token = token
        self.headers = dict(headers)
        self.session_id = None
        self.initialized = None
        self.responses = []
        self._ids = itertools.count(1)

    def initialize(self):
        params = {"protocolVersion": self.revision, "capabilities": self.capabilities, "clientInfo": INFO}
        call = self.request("initialize", params, headers={"MCP-Protocol-Version": None})
        self.initialized = call.result()
        self.session_id = call.response.headers.get("mcp-session-id")
        self.notify("notifications/initialized")
        return self.initialized

    def call(self, tool, arguments=None, *, progress=False, meta=None, params=None, **options):
        """Start a tool call, and return once it has been sent."""
        meta = ({"progressToken": f"progress-{next(self._ids)}"} if progress else {}) | (meta or {})
        params = {"name": tool, "arguments": arguments or {}, **(params or {})}
        return self.request("tools/call", params | ({"_meta": meta} if meta else {}), **options)

    def request(self, method, params=None, *, id=None, **options):
        request_id = next(self._ids) if id is None else id
        return Call(self, request_id, self._send({"id": request_id, "method": method}, params, **options))

    def notify(self, method, params=None, **options):
        response = self._send({"method": method}, params, **options)
        response.wait_for_end()
        return response

    def reply(self, request, result=None, *, error=None, **options):
        """Answer a request from the server."""
        outcome = {"error": error} if error else {"result": result}
        response = self.post({"jsonrpc": "2.0", "id": request["id"], **outcome}, **options)
        response.wait_for_end()
        return response

    def post(self, body, **options):
        """Send bytes, or any JSON value, just as given."""
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        own = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        return self._open("POST", own, content, **options)

    def get(self, last_event_id=None, **options):
        """Resume a stream or, without an id, open the standalone one."""
        return self._open("GET", {"Accept": "text/event-stream", "Last-Event-ID": last_event_id}, **options)

    def listen(self, **options):
        """The standalone stream, as a `Call` to wait on."""
        return Call(self, None, self.get(**options))

    def delete(self, **options):
        response = self._open("DELETE", {}, **options)
        response.wait_for_end()
        return response

    def close(self):
        for response in self.responses:
            response.cut()

    def _send(self, message, params, *, url=None, headers=None):
        routing = {}
        if self.revision == MODERN:
            params = params or {}
            envelope = {PROTOCOL_VERSION: MODERN, CLIENT_CAPABILITIES: self.capabilities, CLIENT_INFO: INFO}
            params = params | {"_meta": envelope | params.get("_meta", {})}
            routing = routing_headers(message["method"], params)
        body = {"jsonrpc": "2.0", **message} | ({} if params is None else {"params": params})
        return self.post(body, url=url, headers=routing | (headers or {}))

    def _open(self, method, own_headers, content=None, *, url=None, headers=None):
        standing = {
            # The header arrived with this revision.
            "MCP-Protocol-Version": self.revision if self.revision >= "2025-06-18" else None,
            "Mcp-Session-Id": self.session_id,
            "Authorization": self.token and f"Bearer {self.token}",
        }
        layers = (standing, own_headers, self.headers, headers or {})
        merged = {name.lower(): value for layer in layers for name, value in layer.items()}
        sent = {name: value for name, value in merged.items() if value is not None}
        response = Response(httpx.Request(method, url or self.url, headers=sent, content=content))
        self.responses.append(response)
        return response
