"""An event stream reads the same whatever ends its lines, and wherever the network cuts it."""

import pytest

from durable_agent.models import streams

LINES = [": comment", "event: ping", "data: no JSON", "", 'data:{"text":', 'data: "é\u2028"}', "", 'data: {"n": 2}']


class Response:
    def __init__(self, body, size):
        self.headers, self._chunks = {}, [body[at : at + size] for at in range(0, len(body), size)]

    async def aiter_bytes(self):
        for chunk in self._chunks:
            yield chunk


class Events(list):
    def add(self, event):
        self.append(event)

    def answer(self, done):
        return self


@pytest.mark.anyio
@pytest.mark.parametrize("size", [1, 2, 3, 1000])
@pytest.mark.parametrize("newline", ["\n", "\r", "\r\n"])
async def test_events_survive_any_line_ending_and_any_cut(newline, size):
    response = Response(newline.join(LINES).encode(), size)
    assert await streams.read(response, Events()) == [{"text": "é\u2028"}, {"n": 2}]
