"""Asks the kernel how many bytes a TCP socket has yet to deliver, and when it last sent any.

Linux can tell even after the connection has been reset. On other systems both functions return 0.
"""

import fcntl
import socket
import struct
import sys
import termios

_INT = struct.Struct("i")
_LAST_DATA_SENT = struct.Struct("44xI")
"""The start of `struct tcp_info`, down to `tcpi_last_data_sent`, which is in milliseconds."""
_IS_LINUX = sys.platform == "linux"


def unacknowledged_bytes(connection: socket.socket) -> int:
    """How many of the bytes written to the socket the peer's machine has not yet acknowledged."""
    return _INT.unpack(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(_INT.size)))[0] if _IS_LINUX else 0


def seconds_since_last_send(connection: socket.socket) -> float:
    if not _IS_LINUX:
        return 0
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_SENT.size)
    return float(_LAST_DATA_SENT.unpack(info)[0]) / 1000
