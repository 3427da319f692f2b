"""A legacy MCP client, without tasks, that knows the right answer to each of its calls."""

from itertools import count

from msgspec import Raw, json

from bench.connection import Connection, Response
from bench.contract import LEGACY, Wrong, tool_result

HEADERS = "content-type: application/json\r\naccept: application/json, text/event-stream\r\n"
HANDSHAKE = {"capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}

_numbers = count(1)
_open = json.Decoder(dict[str, Raw]).decode  # decoded, a large result would take long


class Client:
    """One connection, and so one call at a time."""

    def __init__(self, port: int, connection: Connection, revision: str, token: str) -> None:
        self.port = port
        self.connection = connection
        self.revision = revision
        self.headers = f"{HEADERS}mcp-protocol-version: {revision}\r\n"
        if token:
            self.headers += f"authorization: Bearer {token}\r\n"

    @classmethod
    async def connect(cls, port: int, *, session: bool = True, revision: str = LEGACY, token: str = "") -> "Client":
        client = cls(port, await Connection.open(port), revision, token)
        if session:
            try:
                await client.request("initialize", HANDSHAKE | {"protocolVersion": revision})
                await client.notify("notifications/initialized", {})
            except Wrong:
                client.close()
                raise
        return client

    async def sibling(self) -> "Client":
        """Another connection in the same session."""
        other = await Client.connect(self.port, session=False, revision=self.revision)
        other.headers = self.headers
        return other

    async def reconnect(self) -> None:
        self.close()
        self.connection = await Connection.open(self.port)

    def close(self) -> None:
        self.connection.close()

    def post(self, **message: object) -> Response:
        return self.connection.send("POST", "/mcp", self.headers, json.encode({"jsonrpc": "2.0", **message}))

    async def request(self, method: str, params: dict) -> dict:
        request_id = next(_numbers)
        response = self.post(id=request_id, method=method, params=params)
        await response.ended.wait()
        if method == "initialize" and (session_id := response.headers.get(b"mcp-session-id")):
            self.headers += f"mcp-session-id: {session_id.decode()}\r\n"
        if (result := _result_in(response, request_id)) is None:
            raise Wrong(f"{method} got no answer")
        return result

    async def notify(self, method: str, params: dict) -> None:
        response = self.post(method=method, params=params)
        await response.ended.wait()
        _expect_status(response, 202)

    async def end_session(self) -> None:
        _expect_status(await self.connection.fetch("DELETE", "/mcp", self.headers), 200, 204)

    def call(self, tool: str, **arguments: object) -> "Call":
        return Call(self, tool, {"key": f"call-{next(_numbers)}", **arguments})


class Call:
    """Sent as soon as it is made."""

    def __init__(self, client: Client, tool: str, arguments: dict) -> None:
        self.client, self.tool, self.arguments = client, tool, arguments
        self.key: str = arguments["key"]
        self.id = next(_numbers)
        self.response = client.post(id=self.id, method="tools/call", params={"name": tool, "arguments": arguments})

    def repeat(self) -> "Call":
        return Call(self.client, self.tool, self.arguments)

    async def held(self) -> None:
        """Wait for its stream to begin."""
        await self.response.begun.wait()
        if not self.response.is_stream:
            raise Failed(self, await self.result())

    async def resume(self) -> None:
        """Take up the stream on a new connection."""
        ids = [event[b"id"] for event in self.response.events() if b"id" in event]
        if not ids:
            raise Wrong(f"{self.key} has no answer, and no event id to resume from")
        await self.client.reconnect()
        headers = f"{self.client.headers}last-event-id: {ids[-1].decode()}\r\n"
        self.response = self.client.connection.send("GET", "/mcp", headers)

    async def result(self) -> dict:
        """Wait for the answer, resuming each stream that ends cleanly without it."""
        while True:
            await self.response.ended.wait()
            if (result := _result_in(self.response, self.id)) is not None:
                return result
            await self.resume()

    async def check(self) -> dict:
        """Wait for the answer, which must be the right one."""
        result = await self.result()
        expected = tool_result(self.arguments)
        content = result.get("content", [])[: len(expected["content"])]  # the proxy may add a note
        if result.get("isError") or content != expected["content"]:
            raise Failed(self, result)
        structured = expected.get("structuredContent") if self.client.revision == LEGACY else None
        if structured and result.get("structuredContent") != Raw(json.encode(structured)):
            raise Wrong(f"the structured content of {self.key} was changed")
        return result


class Refused(Wrong):
    """A request was answered with a JSON-RPC error."""


class Failed(Wrong):
    """A call was answered, but not with its result."""

    def __init__(self, call: Call, result: dict) -> None:
        super().__init__(f"{call.key} was answered with {result!r:.500}")
        self.key, self.facts = call.key, proxy_facts(result)


def proxy_facts(result: dict) -> dict:
    """What the proxy says of a call that it answered itself, or that rejoined."""
    return result.get("_meta", {}).get("mcp-task-proxy/call", {})


def _result_in(response: Response, request_id: int) -> dict | None:
    _expect_status(response, 200)
    texts = [event.get(b"data") for event in response.events()] if response.is_stream else [response.body]
    answers = [message for text in texts if text and "method" not in (message := _open(text))]
    if not answers:
        return None
    if len(answers) > 1 or json.decode(answers[0].get("id", b"null")) != request_id:
        raise Wrong(f"request {request_id} was answered with {texts!r:.500}")
    if "error" in answers[0]:
        raise Refused(json.decode(answers[0]["error"])["message"])
    result = _open(answers[0]["result"])
    return {name: raw if name == "structuredContent" else json.decode(raw) for name, raw in result.items()}


def _expect_status(response: Response, *statuses: int) -> None:
    if not response.complete:
        raise Wrong("the connection broke before the response had ended")
    if response.status not in statuses:
        raise Wrong(f"HTTP {response.status}: {bytes(response.body[:500])!r}")
