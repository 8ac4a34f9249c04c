"""Clients that open a connection, and then do not go on."""

import collections
import contextlib
import itertools
import json
import socket
import threading

from local_server import LocalServer

AT_ONCE = 64
SECONDS_BETWEEN = 0.1


def post(body: bytes, declared: int) -> bytes:
    head = f"POST /v1/completions HTTP/1.1\r\nhost: soak\r\ncontent-length: {declared}\r\n\r\n"
    return head.encode() + body


def stall(server: LocalServer, until: threading.Event) -> int:
    """Keeps some stalled sockets open, and replaces them in turn. Gives how many it has opened."""
    unread = json.dumps({"prompt": "Hi", "max_tokens": 4, "stream": True}).encode()
    beginnings = [
        b"",
        b"POST /v1/messages HTTP/1.1\r\nhost: so",
        post(b'{"prompt": "' + b"a" * (32 << 10), 60 << 20),
        post(unread, len(unread)),
    ]
    sockets: collections.deque[socket.socket] = collections.deque()
    opened = 0
    for beginning in itertools.cycle(beginnings):
        if until.wait(SECONDS_BETWEEN if opened >= AT_ONCE else 0):
            break
        sockets.append(server.connect())
        opened += 1
        # The server may hang up on these.
        with contextlib.suppress(ConnectionError):
            sockets[-1].sendall(beginning)
        if len(sockets) > AT_ONCE:
            sockets.popleft().close()
    for each in sockets:
        each.close()
    return opened
