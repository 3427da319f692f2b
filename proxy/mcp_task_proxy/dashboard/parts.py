"""A result's parts, as the page's panel shows them."""

from mcp_task_proxy.admin.results import Binary, Prose, file_name
from mcp_task_proxy.wire.values import Object

_SHOWN_AT_EACH_END = 10_000


def shown(part: Prose | Binary) -> Object:
    """One part of a result, as JSON for the page. A long text is cut down to its start and its end.

    The page's Save button fetches the whole text.
    """
    about = {"uri": part.uri, "name": file_name(part.uri)}
    if isinstance(part, Binary):
        return about | {"kind": "binary", "mimeType": part.mime_type, "data": part.data}
    text, about = part.readable, about | {"kind": "prose", "form": part.form}
    if (left_out := len(text) - 2 * _SHOWN_AT_EACH_END) <= 0:
        return about | {"text": text}
    return about | {"text": text[:_SHOWN_AT_EACH_END], "leftOut": left_out, "end": text[-_SHOWN_AT_EACH_END:]}
