"""An unreliable payment gateway on loopback, and its client. A request and its answer are one line of JSON each."""

import asyncio
import json
import random
import socket
import time
from collections import Counter, defaultdict
from contextlib import suppress

from durable_agent import NotAppliedError, PermanentError, TransientError

CLIENT_TIMEOUT = 0.2
EXPIRY = 0.3
"""A refund posts within this time of being sent, or never. Without such a bound no `settle` would be long enough."""

MISHAPS = {
    "declined": 15,
    "busy": 15,
    "fails-before": 10,
    "fails-after": 10,
    "hangs-up-after": 5,
    "never-posts": 5,
    "answers-late": 5,
    "posts-late": 5,
}


class Gateway:
    def __init__(self, board, seed, rate):
        self.board, self.random = board, random.Random(seed)
        self.weights = [1 - rate, *(rate * share / sum(MISHAPS.values()) for share in MISHAPS.values())]
        self.ledger, self.by_key, self.mishaps = defaultdict(list), {}, Counter()
        self.by_reference, self.blocked = {}, set()
        self.diary = []
        """What people have done. It is kept here because this process is never killed."""

    async def serve(self, listener):
        async with await asyncio.start_server(self._talk, sock=listener) as server:
            await server.serve_forever()

    async def _talk(self, reader, writer):
        with suppress(ConnectionError):
            if line := await reader.readline():
                writer.write(json.dumps(await self._answer(**json.loads(line))).encode() + b"\n")
                await writer.drain()
        writer.close()

    async def _answer(self, verb, order=None, currency=None, key=None, expires=None, reference=None, deed=None):
        if verb == "ledger":
            return {"ledger": self.ledger, "mishaps": self.mishaps, "diary": self.diary}
        if verb == "note":
            return self.diary.append(deed)
        if verb == "find":
            return next(iter(self.ledger.get(order, ())), None)
        if verb == "trace":
            return self.by_reference.get(reference)
        if verb == "reverse":
            if reference not in self.by_reference:
                self.by_reference[reference] = self._post(order, "USD")["receipt"]
            return None
        if verb == "block":
            return self.blocked.add(reference)
        [mishap] = self.random.choices([None, *MISHAPS], self.weights)
        self.mishaps[mishap or "none"] += 1
        if mishap in ("posts-late", "never-posts"):
            await asyncio.sleep(self.random.uniform(CLIENT_TIMEOUT, EXPIRY))
        if mishap == "busy":
            return {"status": 429}
        if mishap in ("fails-before", "never-posts") or time.monotonic() > expires or reference in self.blocked:
            return {"status": 500}
        answer = self.by_key.get(key) or ({"status": 402} if mishap == "declined" else self._post(order, currency))
        if reference and "receipt" in answer:
            self.by_reference[reference] = answer["receipt"]
        if key:
            self.by_key[key] = answer
        if mishap == "answers-late":
            await asyncio.sleep(self.random.uniform(0, 2 * EXPIRY))
        if mishap == "hangs-up-after":
            raise ConnectionResetError
        return {"status": 500} if mishap == "fails-after" else answer

    def _post(self, order, currency):
        self.board.effects += 1
        self.ledger[order].append(f"RF:{order}:{self.board.effects}:{currency}")
        return {"status": 200, "receipt": self.ledger[order][-1]}


def ask(address, timeout=30, **request):
    with socket.create_connection(address, timeout) as connection, connection.makefile("rb") as answer:
        connection.sendall(json.dumps(request).encode() + b"\n")
        return json.loads(answer.readline())


def refund(address, order, currency, key, reference=None):
    """Without a key, the gateway posts as often as it is asked. A reference only lets it be traced or blocked."""
    expires = time.monotonic() + EXPIRY
    request = {"order": order, "currency": currency, "key": key, "expires": expires, "reference": reference}
    answer = ask(address, CLIENT_TIMEOUT, verb="refund", **request)
    if answer["status"] != 200:
        raise {402: PermanentError, 429: NotAppliedError, 500: TransientError}[answer["status"]](str(answer))
    return answer["receipt"]
