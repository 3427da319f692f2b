"""How a finished call's answer goes out, and what follows when a large one is cut on its way.

Socket buffers take megabytes, so the proxy can write an answer whole long before a slow client has it. A gateway that
then reaches its write timeout closes its connection to the proxy with part of the answer unread, and TCP reports such a
close as a reset. So a reset shortly after a large answer is the sign that the answer did not arrive.
"""

from collections.abc import Container, Iterable
from math import inf

from msgspec import Struct

from mcp_task_proxy.core import events as on
from mcp_task_proxy.core.record import TOOL_CALL, Call, Outcome, Ticket
from mcp_task_proxy.core.stream import Stream
from mcp_task_proxy.limits import SMALL_BYTES
from mcp_task_proxy.translate.revisions import REVISIONS

_WATCH_SECONDS = 60
_IDLE_SECONDS = 4
"""A TCP reset shows that an answer was lost only if the connection had been idle for less than this many seconds.

HAProxy also resets connections whose answers did arrive, but only after they have been idle for longer.
"""
_FRESH_SECONDS = 1


class Head(Struct, frozen=True):
    """The HTTP status to send to the client, and whether the upstream's headers and body are passed on with it."""

    status: int = 200
    passes_headers: bool = False
    passes_body: bool = False


_OWN_HEAD = Head()


def head(call: Call, ticket: Ticket, upstream_status: int | None) -> Head:
    """Choose the HTTP status to send to the client, and whether the upstream's headers and body go with it.

    `upstream_status` is None if the upstream gave no status.
    """
    if upstream_status is None or ticket.joined:
        return _OWN_HEAD
    # The upstream's 4xx status is passed on if the client and the upstream both speak a legacy MCP revision, or if the
    # client is modern, since it tells a modern server from a legacy one by that status. A legacy client would crash on
    # the 4xx of a modern server.
    keeps_status = 400 <= upstream_status < 500 and (call.relayed or REVISIONS[ticket.revision].modern)
    if call.outcome is not Outcome.NOT_STARTED:
        return Head(upstream_status if keeps_status and call.outcome is Outcome.ERROR else 200, passes_headers=True)
    if upstream_status in (401, 403) or (keeps_status and (call.relayed or call.method != TOOL_CALL)):
        return Head(upstream_status, passes_headers=True, passes_body=True)
    return _OWN_HEAD


def has_other_requests(ticket: Ticket, others: Iterable[Call], alive: Container[str], now: float) -> bool:
    """Whether the client that sent this request (`ticket`) is also waiting for one of the calls `others`."""
    tickets = (each for call in others for each in call.tickets)
    own = (each for each in tickets if (each.session, each.client) == (ticket.session, ticket.client))
    return any(each.is_waiting(alive, now) for each in own)


def is_watched(call: Call, size: int) -> bool:
    """Whether to watch for this answer being broken off on its way, after it has been written.

    Only a large tool result is watched, since the client can safely ask for any other answer again.
    """
    return size > SMALL_BYTES and call.method == TOOL_CALL


def watch_until(stream: Stream) -> float:
    """Until when to watch the connection for a TCP reset, which may show that the last answer did not arrive."""
    if stream.deadlines.draining:
        return 0
    latest_limit = _latest_limit(stream)
    return max(stream.http.written_at + _WATCH_SECONDS, latest_limit if latest_limit < inf else 0)


def reset_shows_cut(stream: Stream, idle_seconds: float, now: float) -> bool:
    """Whether a TCP reset means that the answer was lost. `idle_seconds` have passed since its last byte was sent.

    The answer was lost if the reset comes soon after that byte, or at the gateway's time limit (`max_stream_seconds`).
    In the second case the connection may have looked idle while the answer was still in a socket buffer.
    """
    return idle_seconds < _IDLE_SECONDS or (_has_reached_limit(stream, now) and now <= _latest_limit(stream))


def _has_reached_limit(stream: Stream, now: float) -> bool:
    return now >= stream.http.began_at + stream.deadlines.stream_life


def _latest_limit(stream: Stream) -> float:
    """The time by which the gateway will surely have ended the response, even if `max_stream_seconds` is a bit low."""
    return stream.http.began_at + 1.25 * stream.deadlines.stream_life + 3


def has_whole_response(call: Call, stream: Stream) -> bool:
    """Whether the call had already finished when this response began, give or take a second.

    The answer then has all the time that the gateway allows a response, and a later response would give it no more.
    """
    return call.since <= stream.http.began_at + _FRESH_SECONDS


def cut(call: Call, ticket: Ticket, stream: Stream, number: int, now: float) -> on.AnswerCut:
    """Build the event that reports an answer broken off just now, on the client request's `number`th response."""
    cannot_fit = _has_reached_limit(stream, now) and has_whole_response(call, stream)
    return on.AnswerCut(ticket.id, number, cannot_fit)
