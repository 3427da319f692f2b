"""Properties of the wire: SSE under any chunking, header values, and JSON that arrives as it was sent."""

import base64
import json
import re
from itertools import pairwise

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from mcp_task_proxy.wire import headers, sse, values
from tests.support import MODERN, wait_until
from tests.support.sse import EventReader

in_memory = settings(derandomize=True, database=None, deadline=None, max_examples=100)
on_sockets = settings(in_memory, max_examples=15, suppress_health_check=list(HealthCheck))

# JSON is generated as text, since a parser would forget how each value was spelled.
numbers = st.from_regex(r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,25})?([eE][+-]?[0-9]{1,3})?", fullmatch=True)
characters = st.characters(codec="utf-8", min_codepoint=0x20, exclude_characters='"\\')
escapes = st.sampled_from([r"\"", r"\\", r"\/", r"\n", r"\r", r"\u0000", r"\u00E9", r"\ud83d\ude00", r"\\ud83d"])
half_pairs = st.integers(0xD800, 0xDFFF).flatmap(lambda code: st.sampled_from([rf"\u{code:04x}", rf"\u{code:04X}"]))
line_breaks = st.sampled_from("\u2028\u2029\u0085")
strings = st.lists(characters | escapes | half_pairs | line_breaks, max_size=6).map(lambda parts: f'"{"".join(parts)}"')
spacing = st.sampled_from(["", " ", "\t", "\n", "\r\n"])


def arrays(elements):
    return st.builds(lambda each, gap: f"[{gap}{f',{gap}'.join(each)}]", st.lists(elements, max_size=3), spacing)


def objects(elements):
    members = st.lists(st.tuples(strings, elements), max_size=3, unique_by=lambda pair: json.loads(pair[0]))
    return st.builds(lambda each, gap: "{" + ",".join(f"{k}:{gap}{v}" for k, v in each) + "}", members, spacing)


scalars = numbers | strings | st.sampled_from(["null", "true", "false"])
documents = st.recursive(scalars, lambda inner: arrays(inner) | objects(inner), max_leaves=8)
AWKWARD = r'[1e400, -0, 1.0, 1.10, 1E+2, 123456789012345678901234567890, "\ud83d", "\udc00\ud83d", {"\ud83d": null}]'
NONCHARACTERS = r'["\ufdd0\ufdd1", "\ufdd0\ufdd1d83d", "\\ufdd0\ufdd10041"]'


def exactly(text):
    """Parse JSON, keeping each number as it was spelled."""
    return json.loads(text, parse_int=lambda n: ("number", n), parse_float=lambda n: ("number", n))


def cut_anywhere(data, stream):
    cuts = data.draw(st.sets(st.integers(0, len(stream))) | st.just(range(len(stream))), label="cuts")
    return [stream[start:end] for start, end in pairwise(sorted({0, *cuts, len(stream)}))]


def decode(chunks):
    decoder = sse.Decoder(limit=1 << 20)
    return [event for chunk in chunks for event in decoder.feed(chunk)]


# Server-sent events

data_lines = st.text(st.characters(codec="utf-8", exclude_characters="\r\n") | line_breaks | st.sampled_from(" :"))


@in_memory
@given(
    events=st.lists(st.lists(data_lines, min_size=1, max_size=3), max_size=4),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    start=st.sampled_from(["", "\ufeff"]),
    unfinished=st.sampled_from(["", "data: {", "data: {}\n"]),
    data=st.data(),
)
def test_sse_events_are_the_same_under_any_chunking(events, newline, start, unfinished, data):
    lines = []
    for event in events:
        for line in event:
            gap = " " if line.startswith(" ") else data.draw(st.sampled_from(["", " "]))
            lines += [f"data:{gap}{line}", *data.draw(st.sampled_from([[], [": comment"], ["event: message"]]))]
        lines.append("")
    stream = (start + "".join(line + newline for line in lines) + unfinished).encode()
    assert [event.data.decode() for event in decode(cut_anywhere(data, stream))] == list(map("\n".join, events))


@in_memory
@given(st.lists(documents, max_size=3), st.data())
def test_framed_json_is_one_event_each_to_any_reader(texts, data):
    frames = [sse.frame(sse.Event(text.encode(), sse.fields(str(n)))) for n, text in enumerate(texts)]
    chunks = cut_anywhere(data, sse.KEEPALIVE.join(map(b"".join, frames)))
    independent = EventReader()
    for chunk in chunks:
        independent.feed(chunk)
    expected = list(map(exactly, texts))
    assert [(int(event.id), exactly(event.data)) for event in independent.events] == list(enumerate(expected))
    assert [exactly(event.data) for event in decode(chunks)] == expected


# Header values

lookalikes = st.text("=?base64QQ", max_size=4).map("=?base64?{}?=".format)
header_texts = st.text() | st.text(" \t\r\n\x00\x7fa:") | lookalikes


@in_memory
@given(header_texts)
def test_any_text_survives_a_header_as_printable_ascii(text):
    encoded = headers.encode_value(text)
    assert re.fullmatch(r"[ -~]*", encoded) and encoded == encoded.strip()
    wrapped = re.fullmatch(r"=\?base64\?(.*)\?=", encoded)
    assert (base64.b64decode(wrapped[1]).decode() if wrapped else encoded) == text
    assert headers.decode_value(encoded) == text


@in_memory
@given(st.from_regex(r"[A-Za-z0-9_./:-]+( [a-z]+)*", fullmatch=True))
def test_plain_text_is_not_wrapped(text):
    assert headers.encode_value(text) == text


@on_sockets
@given(text=header_texts.filter(bool))
def test_any_task_id_reaches_the_upstream_in_mcp_name(client, upstream, text):
    def finish_at_once(request):
        upstream.tasks.clear()
        task = upstream.create_task(request, text)
        handle = task.handle()
        task.complete("flashed")
        return handle

    upstream.tool("flash", finish_at_once)
    call = client.call("flash")
    wait_until(lambda: call.answered or upstream.rejections)
    assert upstream.rejections == []
    assert call.text() == "flashed"


# JSON


@in_memory
@given(documents)
@example(AWKWARD)
@example(NONCHARACTERS)
def test_unopened_json_is_written_back_byte_for_byte(text):
    assert values.encode(values.parse(text.encode())) == text.encode()


@in_memory
@given(objects(documents))
def test_an_opened_object_keeps_its_keys_and_values(text):
    assert exactly(values.encode(values.members(values.parse(text.encode())))) == exactly(text)


@pytest.mark.parametrize("revision", ["2025-11-25", MODERN])
@pytest.mark.parametrize("as_task", [False, True], ids=["at once", "as a task"])
@on_sockets
@given(text=documents)
@example(text=AWKWARD)
def test_any_json_crosses_the_proxy_unchanged_both_ways(connect, proxy, upstream, revision, as_task, text):
    def answer(request, **result):
        message = json.dumps({"jsonrpc": "2.0", "id": request.id, "result": {"resultType": "complete", **result}})
        request.respond(200, message.replace('"VALUE"', text).encode(), {"Content-Type": "application/json"})

    result = {"content": [], "structuredContent": {"value": "VALUE"}, "vendor": "VALUE", "_meta": {"a.b/c": "VALUE"}}
    upstream.tool("flash", upstream.create_task if as_task else lambda request: answer(request, **result))
    upstream.methods["tasks/get"] = lambda request: answer(request, **request.params, status="completed", result=result)

    client = connect(proxy, revision)
    template = client.call("echo", {"value": "VALUE"}, meta={"a.b/c": "VALUE"}, params={"vendor": "VALUE"})
    template.answer()
    sent = template.response.request
    body = sent.content.replace(b'"echo"', b'"flash"').replace(b'"VALUE"', text.encode())
    response = client.post(body, headers={"mcp-name": "flash", "mcp-method": "tools/call"})
    response.wait_for_end()

    up = exactly(upstream.calls[-1].body)["params"]
    down = exactly(response.events[-1].data if response.is_stream else response.body)["result"]
    arrived = [up["arguments"]["value"], up["vendor"], up["_meta"]["a.b/c"]]
    arrived += [down["structuredContent"]["value"], down["vendor"], down["_meta"]["a.b/c"]]
    assert arrived == [exactly(text)] * 6


def test_half_a_surrogate_pair_in_a_status_message_is_not_garbled(client, upstream):
    def report(request):
        task = upstream.tasks[0].describe() | {"resultType": "complete", "statusMessage": "cut \ud83d"}
        body = json.dumps({"jsonrpc": "2.0", "id": request.id, "result": task})
        request.respond(200, body.encode(), {"Content-Type": "application/json"})

    upstream.methods["tasks/get"] = report
    call = client.call("flash", progress=True)
    messages = call.follow_until(lambda: [each["message"] for each in call.progress if "message" in each])
    assert messages[0] in ("cut \ud83d", "cut \N{REPLACEMENT CHARACTER}")
