"""A network between the journal and PostgreSQL that fails at a commit."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class _Link(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        if proxy.down:
            return
        with socket.create_connection(("127.0.0.1", proxy.target)) as server, suppress(ConnectionError):
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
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


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    plan, down, cuts = None, False, 0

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
            proxy.shutdown()
            thread.join()
