"""Fixed limits, each set well above real use."""

MIB = 1024 * 1024
SMALL_BYTES = 256 * 1024
"""A message of up to this size does not count against `max_buffered_mib`, and never waits for room."""

REQUEST_HEAD_BYTES = 128 * 1024
"""The most that a request line and its headers may have together."""
REQUEST_HEADERS = 1000
REQUEST_SECONDS: float = 25
"""How long a request's head may take to arrive, and also the longest pause allowed in its body."""
SLOWEST_BYTES_PER_SECOND = 500
"""A body must keep up this rate, so that a trickle cannot hold a connection."""
STALLED_READER_SECONDS: float = 60
"""How long a client may take no bytes of a response before its connection is dropped."""
SPOOL_BYTES = 2048 * MIB
"""The most that is kept in temporary files, of messages that slow clients are sending or reading."""
REQUEST_BYTES = 32 * MIB
UPSTREAM_MESSAGE_BYTES = 64 * MIB
"""The most that one message from an upstream may have, after decompression."""
UPSTREAM_HEADER_BYTES = 128 * 1024
"""The most that the headers of an upstream's response may have together."""
HANDSHAKE_BYTES = 64 * 1024
"""The most that a session stores of its `initialize` request. Its subscribed URIs have the same limit."""
TOOL_LIST_BYTES = 16 * MIB
"""The most that the proxy reads, over all pages, when it asks an upstream for `tools/list` itself."""
NESTING = 256
BATCH_LENGTH = 100
INPUT_ROUNDS = 100
RESUMPTIONS = 900
"""The most times that the proxy ends one call's stream for the client to reconnect with `Last-Event-ID`.

Python clients recurse on each reconnection, and overflow their stack at about 960.
"""
GATEWAY_PROBE_SECONDS = 3600
"""The longest test stream that `check --through` may ask the proxy for, when it measures a gateway's timeouts."""
BACKLOG_BYTES = MIB
"""The most that is kept of notifications for a client that is slow or away. The oldest are dropped first."""
