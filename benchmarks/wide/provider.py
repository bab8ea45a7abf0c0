"""A provider on loopback, in a process of its own. The model named N asks for N charges and then answers.

It takes the step from the whole receipts in the request, so a client that sends less than the history never ends well.
"""

import json
import multiprocessing
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.wide.workload import RECEIPT

Json = dict[str, Any]


def _chat(step: int, is_last: bool) -> tuple[Json, list[Json]]:
    """The whole answer, and the events that stream it."""
    head = {"id": f"chat-{step}", "created": 1, "model": "bench"}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 15}
    function = {"name": "charge", "arguments": json.dumps({"n": step})}
    call = {"id": f"call_{step}", "type": "function", "function": function}
    if is_last:
        message, reason = {"role": "assistant", "content": "done"}, "stop"
        deltas = [message]
    else:
        message, reason = {"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls"
        deltas = [message | {"tool_calls": [call | {"index": 0, "function": function | {"arguments": ""}}]}]
        deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": part}}]} for part in function["arguments"]]
    chunk, end = head | {"object": "chat.completion.chunk"}, {"index": 0, "finish_reason": reason}
    events = [chunk | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    events += [chunk | {"choices": [end | {"delta": {}}]}, chunk | {"choices": [], "usage": usage}]
    return head | {"object": "chat.completion", "choices": [end | {"message": message}], "usage": usage}, events


def _responses(step: int, is_last: bool) -> tuple[Json, list[Json]]:
    item: Json = {"id": f"item_{step}", "status": "completed"}
    place = {"item_id": item["id"], "output_index": 0}
    if is_last:
        part = {"type": "output_text", "text": "done", "annotations": []}
        item |= {"type": "message", "role": "assistant", "content": [part]}
        empty: Json = {"content": []}
        deltas = [place | {"type": "response.output_text.delta", "content_index": 0, "delta": "done", "logprobs": []}]
    else:
        arguments, empty = json.dumps({"n": step}), {"arguments": ""}
        item |= {"type": "function_call", "call_id": f"call_{step}", "name": "charge", "arguments": arguments}
        deltas = [place | {"type": "response.function_call_arguments.delta", "delta": part} for part in arguments]
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    details = {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    head = {"id": f"resp_{step}", "object": "response", "created_at": 1, "model": "bench"}
    answer = head | {"status": "completed", "output": [item], "usage": usage | details}
    events = [
        {"type": "response.created", "response": head | {"status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": item | empty},
        *deltas,
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {"type": "response.completed", "response": answer},
    ]
    return answer, [event | {"sequence_number": n} for n, event in enumerate(events)]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_chat = self.path.endswith("/chat/completions")
        history = request["messages" if is_chat else "input"]
        step = sum(item.get("content" if is_chat else "output") == RECEIPT for item in history)
        if step < (len(history) - 1) // 2:
            self.send_error(400, "A receipt is missing from the history")
            return
        answer, events = (_chat if is_chat else _responses)(step, step == int(request["model"]))
        kind, body = "application/json", json.dumps(answer)
        if request.get("stream"):
            lines = [*map(json.dumps, events), *["[DONE]"] * is_chat]
            kind, body = "text/event-stream", "".join(f"data: {line}\n\n" for line in lines)
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args: Any) -> None:
        pass


def _serve(pipe: Connection) -> None:
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        pipe.send(server.server_port)
        server.serve_forever()


@contextmanager
def serving() -> Iterator[str]:
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    theirs.close()
    try:
        yield f"http://127.0.0.1:{ours.recv()}/v1"
    finally:
        process.terminate()
        process.join()
