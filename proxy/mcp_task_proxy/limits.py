"""Fixed limits, each set well above real use."""

MIB = 1024 * 1024
SMALL_BYTES = 256 * 1024
"""A message of up to this size does not count against `max_buffered_mib`, and never waits for room."""

REQUEST_HEAD_BYTES = 128 * 1024
"""The request line and the headers together."""
REQUEST_HEADERS = 1000
REQUEST_SECONDS: float = 25
"""For a request's head to arrive, and the longest pause in its body."""
SLOWEST_BYTES_PER_SECOND = 500
"""A body must keep up this rate, so that a trickle cannot hold a connection."""
STALLED_READER_SECONDS: float = 60
STALLED_READER_HASTE = 6
"""How many times as fast that time runs while other results wait for memory."""
REQUEST_BYTES = 32 * MIB
UPSTREAM_MESSAGE_BYTES = 64 * MIB
"""After decompression."""
UPSTREAM_HEADER_BYTES = 128 * 1024
"""All the headers of an upstream's response together."""
HANDSHAKE_BYTES = 64 * 1024
"""What a session keeps of `initialize`, and as much again of subscribed URIs."""
TOOL_LIST_BYTES = 16 * MIB
"""The pages of `tools/list` that the proxy reads for itself."""
NESTING = 256
BATCH_LENGTH = 100
INPUT_ROUNDS = 100
RESUMPTIONS = 900
"""Python clients resume by recursion, and overflow their stack at about 960."""
BACKLOG_BYTES = MIB
"""Notifications kept for a client that is slow or away. The oldest go first."""
