"""A network between the journal and PostgreSQL that fails at a commit, stalls, or loses its client."""

import ctypes
import select
import socket
import socketserver
import struct
import threading
from contextlib import contextmanager, suppress

_SO_ATTACH_FILTER, _BPF_RETURN = 26, 6


def _go_deaf(end):
    """Make Linux drop every packet for this socket, unacknowledged, as if its machine had been unplugged."""
    keep_no_bytes = ctypes.create_string_buffer(struct.pack("HBBI", _BPF_RETURN, 0, 0, 0))
    end.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", 1, ctypes.addressof(keep_no_bytes)))


class _Link(socketserver.BaseRequestHandler):
    stalled = False

    def handle(self):
        proxy, client = self.server, self.request
        if proxy.down:
            return
        proxy.links.append(self)
        with socket.create_connection(("127.0.0.1", proxy.target)) as server, suppress(ConnectionError):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            source = server
            while True:
                before, source = source, select.select([client, server], [], [])[0][0]
                proxy.round_trips += before is server and source is client
                if self.stalled or proxy.stalled:
                    proxy.closing.wait()
                    return
                if not (data := source.recv(1 << 16)):
                    return
                if source is client and proxy.keeps and b"BEGIN\0" in data:
                    self._keep(data, server)
                    return
                if source is client and b"COMMIT\0" in data and proxy.vanishes:
                    _go_deaf(server)
                    server.sendall(data)
                    proxy.cuts += 1
                    proxy.closing.wait()
                    return
                if source is client and b"COMMIT\0" in data and proxy.plan:
                    (arrives, proxy.down), proxy.plan = proxy.plan, None
                    proxy.cuts += 1
                    if arrives:
                        server.sendall(data)
                        while (answer := server.recv(1 << 16)) and b"COMMIT\0" not in answer:
                            pass
                    return
                (server if source is client else client).sendall(data)

    def _keep(self, data, server):
        proxy, client = self.server, self.request
        proxy.keeps = False
        while b"COMMIT\0" not in data:
            data += client.recv(1 << 16)
        proxy.cuts += 1
        client.shutdown(socket.SHUT_RDWR)
        proxy.late.wait()
        server.sendall(data)
        while (answer := server.recv(1 << 16)) and b"COMMIT\0" not in answer:
            pass
        proxy.delivered.set()


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    plan, down, cuts, keeps = None, False, 0, False
    round_trips = 0
    """How often, on any connection, a client has spoken after the server."""
    stalled = False
    """Connections are accepted and stay open at both ends, but nothing more is forwarded."""
    vanishes = False
    """The next commit reaches the server, which then never hears from the client's machine again."""

    def __init__(self, *args):
        super().__init__(*args)
        self.links, self.closing = [], threading.Event()
        self.late, self.delivered = threading.Event(), threading.Event()

    def keep_next_commit(self):
        """Its sender is cut off, and the server gets nothing of the transaction until `deliver_late`."""
        self.keeps = True

    def deliver_late(self):
        self.late.set()
        assert self.delivered.wait(30)

    def stall_open_connections(self):
        for link in self.links:
            link.stalled = True

    def cut_next_commit(self, *, arrives, stays_down):
        """Its sender hears nothing, whether or not it `arrives`."""
        self.plan = arrives, stays_down


@contextmanager
def proxy_to(port):
    with Proxy(("127.0.0.1", 0), _Link) as proxy:
        proxy.target, proxy.port = port, proxy.server_address[1]
        thread = threading.Thread(target=proxy.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield proxy
        finally:
            proxy.closing.set()
            proxy.late.set()
            proxy.shutdown()
            thread.join()
