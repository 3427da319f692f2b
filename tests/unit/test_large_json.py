"""JSON that is too large to open: it is read in pieces, and means the same wherever the cuts fall."""

import json
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcp_task_proxy import limits
from mcp_task_proxy.errors import Malformed, OverLimit
from mcp_task_proxy.wire import outline, values
from tests.unit.test_wire_properties import documents, exactly, in_memory

PADDING = "x" * 300_000
lookalikes = st.text('[]{},:"\\ ', max_size=8).map(json.dumps)
elements = st.lists(documents | lookalikes | lookalikes.map("[{0},[{0}]]".format), max_size=5)


def parse(text):
    return values.parse(text.encode())


def fingerprint(text):
    return values.fingerprint(parse(text))


def depth(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth, inner), default=0) if isinstance(value, dict | list) else 0


@in_memory
@given(elements, st.integers(1, 12))
def test_depth_and_items_do_not_depend_on_the_cuts(texts, piece_bytes):
    text = f"[{', '.join(texts)}]"
    data, deepest = memoryview(text.encode()), depth(exactly(text))
    with patch.object(outline, "PIECE_BYTES", piece_bytes):
        assert outline.nests_deeper(data, deepest - 1) and not outline.nests_deeper(data, deepest)
        assert [item for run in outline.runs(data) for item in exactly(b"[%b]" % run)] == exactly(text)


@in_memory
@given(documents)
def test_a_quoted_value_reads_back_as_its_text(text):
    assert json.loads(values.encode(values.quoted(parse(text)))) == text


def test_the_nesting_limit_holds_far_into_a_message():
    def nested(levels):
        return f'["{PADDING}", {"[" * (levels - 1)}{"]" * (levels - 1)}]'

    parse(nested(limits.NESTING))
    with pytest.raises(OverLimit, match="nested"):
        parse(nested(limits.NESTING + 1))


def test_utf8_is_checked_across_pieces():
    data = json.dumps("😀" * 50_000, ensure_ascii=False).encode()
    assert values.encode(values.parse(data)) == data
    with pytest.raises(Malformed, match="UTF-8"):
        values.parse(data[:-2] + b'"')


def test_opening_has_a_limit_and_reading_has_none():
    most = values.MOST_OPENED
    assert len(values.items(parse(json.dumps([0] * most)))) == most
    assert list(values.members(parse(json.dumps(dict.fromkeys(range(most)))))) == list(map(str, range(most)))
    numbers = list(range(most + 1))
    array, mapping = parse(json.dumps(numbers)), parse(json.dumps({f"k{n}": n for n in numbers}))
    with pytest.raises(OverLimit, match=f"limit of {most}"):
        values.items(array)
    with pytest.raises(OverLimit, match=f"limit of {most}"):
        values.members(mapping)
    assert json.loads(values.encode(values.array(values.each_item(array)))) == numbers
    assert [values.number(values.member(mapping, key)) for key in ("k0", f"k{most}", "absent")] == [0, most, None]
    assert (values.member(array, "k0"), values.members(array), values.items(mapping)) == (None, {}, [])


@pytest.mark.parametrize("key", ["é", 'a"b', "a\\b", "a\nb", ""])
def test_a_member_is_found_under_any_name(key):
    assert values.number(values.member(parse(json.dumps({"image": PADDING, key: 1})), key)) == 1


@pytest.mark.parametrize("image", ["", PADDING], ids=["small", "large"])
def test_a_fingerprint_ignores_spelling_and_nothing_else(image):
    first = fingerprint(f'{{"image":"{image}","slot":{{"a":5,"b":"é"}}}}')
    assert first == fingerprint(f'{{ "slot": {{"b": "\\u00e9", "a": 5.0}}, "image": "{image}" }}')
    assert first != fingerprint(f'{{"image":"{image}","slot":{{"a":"5","b":"é"}}}}')
    assert first != fingerprint(f'{{"image":"{image}y","slot":{{"a":5,"b":"é"}}}}')


def test_a_fingerprint_takes_more_members_than_can_be_opened():
    many = dict.fromkeys(range(values.MOST_OPENED + 1), 0)
    assert fingerprint(json.dumps(many)) == fingerprint(json.dumps(many)) != fingerprint(json.dumps(many | {7: 1}))


def test_the_canonical_form_is_the_one_in_stored_digests():
    text = '{"b": [5.0, 1.50, 1E+2, -0, 123456789012345678901234567890], "a": "\\u00e9\\/\\n"}'
    assert values.canonical(parse(text)) == '{"a":"é/\\n","b":[5,1.5,1E+2,-0,123456789012345678901234567890]}'
