"""A model server on loopback, for tests that go through the real SDK."""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, NamedTuple


@dataclass
class Response:
    """`body` is JSON or bytes. With None, the connection is dropped unanswered."""

    body: Any
    status: int = 200
    headers: dict = field(default_factory=dict)


class Request(NamedTuple):
    path: str
    headers: Any
    body: dict
    port: int


def says(content, finish="stop", usage=None, **fields):
    message = {"role": "assistant", "content": content, **fields}
    return Response({"choices": [{"index": 0, "finish_reason": finish, "message": message}], "usage": usage})


def tool_call(name, arguments="{}", id="call_1", **fields):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}, **fields}


def fails(status, message="It went wrong", code=None, headers=None):
    return Response({"error": {"message": message, "code": code}}, status, headers or {})


def streams(*events, **headers):
    """An event stream. An event is JSON, or text such as "[DONE]"."""
    lines = (event if isinstance(event, str) else json.dumps(event, ensure_ascii=False) for event in events)
    body = "".join(f"data: {line}\n\n" for line in lines).encode()
    return Response(body, headers={"Content-Type": "text/event-stream", **headers})


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def responds(*output, status="completed", **fields):
    """An answer of the Responses API."""
    return Response({"status": status, "output": list(output), **fields})


def message_item(text, **fields):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}], **fields}


def call_item(name, arguments="{}", call_id="call_1", **fields):
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments, **fields}


class Provider(ThreadingHTTPServer):
    """Gives its script in order, then repeats the last entry: a `Response`, or a function of the `Request`."""

    request_queue_size = 128

    def __init__(self, *script):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script = script
        self.requests = []
        self.lock = threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def answer(self, request):
        with self.lock:
            entry = self.script[min(len(self.requests), len(self.script) - 1)]
            self.requests.append(request)
        return entry(request) if callable(entry) else entry


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # Clients time out and are killed.
            super().handle()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        response = self.server.answer(Request(self.path, self.headers, body, self.client_address[1]))
        if response.body is None:
            self.close_connection = True
            return
        payload = response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
        self.send_response(response.status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(payload),
            **response.headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(payload)

    def log_message(self, *_):
        pass
