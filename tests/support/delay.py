"""A proxy on loopback that makes a server seem to be on another machine, by holding every byte for a fixed time.

It runs in a process of its own, so that it neither waits for its client's interpreter lock nor dies when its client
is killed. One thread serves all connections and never blocks on any of them. As the delay is the same for all, one
queue in the order of arrival is also in the order of departure.
"""

import ctypes
import select
import selectors
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

ONE_WAY = 0.0005
"""The seconds added in each direction. A database in the same cloud region is about this far away."""

_PR_SET_TIMERSLACK = 29
_END_OF_STREAM = b""


@contextmanager
def delayed(port: int, one_way: float = ONE_WAY) -> Iterator[int]:
    """Yield a port that leads to `port` after the delay. The server there may stop and start in the meantime."""
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        command = [sys.executable, "-I", __file__, str(listener.fileno()), str(port), str(one_way)]
        # Its own process group spares it a Ctrl-C, after which its clients still have to close their connections.
        process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], process_group=0)
        proxy_port = listener.getsockname()[1]
    with process:
        try:
            yield proxy_port
        finally:
            process.kill()


class _End:
    """One of the two sockets of a relayed connection."""

    __slots__ = ("events", "has_ended", "other", "socket", "unsent", "was_told_of_end")
    other: "_End"

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.unsent: deque[bytes] = deque()
        """What is due here and did not fit, because the program at this end is not reading."""
        self.events = 0
        self.has_ended = self.was_told_of_end = False


class _Relay:
    def __init__(self, listener: socket.socket, port: int, one_way: float) -> None:
        self._listener, self._port, self._one_way = listener, port, one_way
        self._in_flight: deque[tuple[float, _End, bytes]] = deque()
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)
        self._selector.register(sys.stdin, selectors.EVENT_READ)

    def serve(self) -> None:
        """Return when standard input closes, which it does however the parent dies."""
        in_flight, selector, clock = self._in_flight, self._selector, time.monotonic
        watched = [selector.fileno()]
        while True:
            while in_flight and in_flight[0][0] <= clock():
                _, end, data = in_flight.popleft()
                self._deliver(end, data)
            # epoll rounds a timeout up to a millisecond, and select() is slow with hundreds of sockets. So select()
            # keeps the time and watches only the selector, which is readable when any socket is ready.
            if in_flight and not select.select(watched, (), (), max(in_flight[0][0] - clock(), 0))[0]:
                continue
            for key, events in selector.select(0 if in_flight else None):
                if key.data:
                    if events & selectors.EVENT_READ:
                        self._receive(key.data)
                    if events & selectors.EVENT_WRITE:
                        self._flush(key.data)
                elif key.fileobj is self._listener:
                    self._accept()
                else:
                    return

    def _accept(self) -> None:
        try:
            client = _End(self._listener.accept()[0])
        except (BlockingIOError, ConnectionError):
            return
        server = _End(socket.socket())
        # If the server is down, the first read fails, and the client is told of that as of any other end.
        server.socket.connect_ex(("127.0.0.1", self._port))
        client.other, server.other = server, client
        self._watch(client)
        self._watch(server)

    def _receive(self, end: _End) -> None:
        try:
            data = end.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = _END_OF_STREAM
        self._in_flight.append((time.monotonic() + self._one_way, end.other, data))
        if data == _END_OF_STREAM:
            end.has_ended = True
            self._watch(end)

    def _deliver(self, end: _End, data: bytes) -> None:
        end.unsent.append(data)
        if len(end.unsent) == 1:
            self._flush(end)

    def _flush(self, end: _End) -> None:
        unsent = end.unsent
        while unsent and (data := unsent[0]) != _END_OF_STREAM:
            try:
                sent = end.socket.send(data)
            except BlockingIOError:
                break
            except OSError:
                # Nobody is there to read it. What that end said before it went must still reach the other.
                sent = len(data)
            if sent < len(data):
                unsent[0] = data[sent:]
                break
            unsent.popleft()
        if unsent and unsent[0] == _END_OF_STREAM:
            unsent.popleft()
            end.was_told_of_end = True
            with suppress(OSError):
                end.socket.shutdown(socket.SHUT_WR)
        if unsent or end.events & selectors.EVENT_WRITE:
            self._watch(end)
            self._watch(end.other)
        if end.was_told_of_end and end.other.was_told_of_end:
            end.socket.close()
            end.other.socket.close()

    def _watch(self, end: _End) -> None:
        """Stop reading from an end while the other is full, so that a sender has to wait as on a real network."""
        events = 0 if end.has_ended or end.other.unsent else selectors.EVENT_READ
        if end.unsent:
            events |= selectors.EVENT_WRITE
        if end.events:
            self._selector.unregister(end.socket)
        if events:
            self._selector.register(end.socket, events, end)
        end.events = events


if __name__ == "__main__":
    if sys.platform == "linux":
        # By default Linux lets a timer fire up to 50 microseconds late, which is a tenth of the delay.
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, ctypes.c_ulong(1))
    _Relay(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), float(sys.argv[3])).serve()
