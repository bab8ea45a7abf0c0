"""The proxy that puts PostgreSQL at a distance for `make bench` and `make chaos`."""

import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import delay
import pytest


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        self.listener = self.listen(0)

    def listen(self, port):
        listener = self.enter_context(socket.create_server(("127.0.0.1", port)))
        listener.settimeout(10)
        return listener

    def client(self):
        return self.enter_context(socket.create_connection(("127.0.0.1", self.port), timeout=10))

    def pair(self):
        client, server = self.client(), self.enter_context(self.listener.accept()[0])
        server.settimeout(10)
        return client, server


@contextmanager
def network(one_way=delay.ONE_WAY):
    with Network() as net, delay.delayed(net.listener.getsockname()[1], one_way) as net.port:
        yield net


def round_trip(pairs):
    began = time.monotonic()
    for number, (client, _) in enumerate(pairs):
        client.sendall(b"%d" % number)
    for _, server in pairs:
        server.sendall(server.recv(100))
    assert [int(client.recv(100)) for client, _ in pairs] == list(range(len(pairs)))
    return time.monotonic() - began


def read_to_end(end):
    with end.makefile("rb") as stream:
        return stream.read()


def test_round_trip_takes_the_delay_twice_and_is_not_rounded_to_milliseconds():
    with network() as net:
        pair = net.pair()
        assert 0.001 <= min(round_trip([pair]) for _ in range(500)) < 0.002


def test_400_connections_wait_side_by_side():
    with network(one_way=0.1) as net:
        assert 0.2 <= round_trip([net.pair() for _ in range(400)]) < 5


def test_reader_that_stalls_holds_up_only_its_own_sender_and_then_gets_every_byte_in_order():
    data = random.Random(0).randbytes(64_000_000)
    with network() as net, ThreadPoolExecutor() as threads:
        client, server = net.pair()
        sending = threads.submit(lambda: (client.sendall(data), client.shutdown(socket.SHUT_WR)))
        with pytest.raises(TimeoutError):
            sending.result(timeout=1)
        round_trip([net.pair()])
        is_intact = read_to_end(server) == data
        assert is_intact


def test_last_words_arrive_before_the_end_of_the_connection():
    with network() as net:
        client, server = net.pair()
        client.sendall(b"COMMIT")
        client.shutdown(socket.SHUT_WR)
        assert read_to_end(server) == b"COMMIT"
        server.sendall(b"done")
        server.close()
        assert read_to_end(client) == b"done"


def test_server_can_crash_and_come_back():
    with network() as net:
        port = net.listener.getsockname()[1]
        client, server = net.pair()
        # Closing a socket that has unread data resets the connection, as a crash does.
        client.sendall(b"unread")
        server.recv(1)
        server.close()
        net.listener.close()
        assert read_to_end(client) == b""
        assert read_to_end(net.client()) == b""
        net.listener = net.listen(port)
        round_trip([net.pair()])


def test_proxy_ends_when_its_parent_is_killed():
    code = "import delay, sys\nwith delay.delayed(int(sys.argv[1])) as port: print(port, flush=True); input()"
    with Network() as net:
        command = [sys.executable, "-c", code, str(net.listener.getsockname()[1])]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, cwd=Path(delay.__file__).parent, stdin=pipe, stdout=pipe) as parent:
            net.port = int(parent.stdout.readline())
            client, server = net.pair()
            round_trip([(client, server)])
            parent.kill()
        assert read_to_end(client) == b""
