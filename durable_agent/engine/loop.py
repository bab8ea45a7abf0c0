"""The ReAct loop: ask the model, see its calls through, and again until it answers."""

import asyncio
import random
import string
import time
from collections.abc import Sequence
from typing import Any

from durable_agent import clock, transcript
from durable_agent.engine.call import Blocked, see_through
from durable_agent.engine.limits import Limits
from durable_agent.engine.planning import Call, Setting, plan
from durable_agent.engine.session import caught
from durable_agent.errors import ModelError, PermanentError, RunPausedError, TransientError, paused_by
from durable_agent.journal import calls, runs
from durable_agent.journal.calls import Step
from durable_agent.journal.runs import Claim
from durable_agent.models.protocol import Model, ModelRequest, Reply, ToolCall
from durable_agent.records import Message, RunResult, Usage
from durable_agent.text import shorten, storable, to_json
from durable_agent.tools.arguments import read_arguments
from durable_agent.tools.options import MAX_CALLS_PER_REPLY, MAX_ID_BYTES, MAX_TEXT_CHARS
from durable_agent.transcript import Entry

_ID_CHARACTERS = string.ascii_letters + string.digits


class Loop:
    def __init__(self, setting: Setting, claim: Claim, model: Model, instructions: str | None, limits: Limits) -> None:
        self._setting, self._model, self._limits = setting, model, limits
        self._session, self._lease = setting.session, setting.lease
        self._schemas = [tool.schema for tool in setting.tools.values()]
        self._entries = entries = claim.entries
        self._steps = sum(entry.kind == "model" for entry in entries)
        self._tokens = sum(entry.input_tokens + entry.output_tokens for entry in entries)
        self._messages: list[Message] = [{"role": "system", "content": storable(instructions)}] if instructions else []
        self._messages += transcript.messages_of(claim.earlier, limits.abridge)
        self._told = 0
        """How many of the entries are in `_messages`."""
        self.released = False

    async def run(self) -> RunResult[Any]:
        # Only the last reply can have open calls.
        first = len(self._entries)
        while self._entries[first - 1].kind == "tool":
            first -= 1
        started: list[tuple[Call, Step]] = []
        while True:
            await self._finish_calls(first, started)
            asked_at, began = clock.stamp(), time.perf_counter()
            reply, asked = await self._ask_model()
            timing = asked_at, round((time.perf_counter() - began) * 1000)
            if not asked:
                self._entries.append(await self._session.write(runs.complete, self._lease, reply, *timing))
                self.released = True
                return transcript.result_of(self._lease.run_id, self._entries)
            first = len(self._entries) + 1
            started = await self._record(reply, asked, timing)

    async def _ask_model(self) -> tuple[Entry, list[Entry]]:
        self._limits.check(self._lease.run_id, "max_steps", self._steps + 1)
        self._limits.check(self._lease.run_id, "max_tokens", self._tokens + 1)
        self._messages += transcript.messages_of(self._entries[self._told :], self._limits.abridge)
        self._told = len(self._entries)
        try:
            with self._session.interruptible():
                reply = await self._model.complete(ModelRequest(self._messages.copy(), self._schemas, self._steps))
        except (TransientError, PermanentError) as error:
            raise ModelError(f"The model failed: {error}") from error
        if not isinstance(reply, Reply):
            raise ModelError(f"{type(self._model).__name__}.complete must return a Reply, not {type(reply).__name__}.")
        _check_size(reply)
        return _reply_entry(reply), _call_entries(reply.calls)

    async def _record(self, reply: Entry, asked: list[Entry], timing: tuple[str, int]) -> list[tuple[Call, Step]]:
        """Journal a reply, and with it the first step of the calls that start at once."""
        calls_before = len(self._entries) - 1 - self._steps
        planned = [await plan(self._setting, call) for call in asked[: self._next_batch(asked, 0, calls_before)]]
        plans = [call.plan for call in planned]
        reply, steps = await self._session.write(calls.record_reply, self._lease, reply, asked, plans, *timing)
        self._entries += [reply, *(step.call for step in steps)]
        self._steps += 1
        self._tokens += reply.input_tokens + reply.output_tokens
        return list(zip(planned, steps, strict=False))

    def _next_batch(self, entries: Sequence[Entry], at: int, calls_before: int) -> int:
        """How many calls run together from here: neighbouring reads, or one side effect. None past the limit."""
        end = at + 1
        if self._setting.is_read(entries[at]):
            while end < len(entries) and self._setting.is_read(entries[end]):
                end += 1
        limit = self._limits.max_tool_calls
        return end - at if limit is None else max(min(end - at, limit - calls_before), 0)

    async def _finish_calls(self, at: int, started: Sequence[tuple[Call, Step | None]]) -> None:
        entries = self._entries
        while at < len(entries):
            if not started:
                if entries[at].category:
                    at += 1
                    continue
                calls_before = at - 1 - self._steps
                self._limits.check(self._lease.run_id, "max_tool_calls", calls_before + 1)
                batch = entries[at : at + self._next_batch(entries, at, calls_before)]
                started = [(await plan(self._setting, entry), None) for entry in batch]
            blocked = await self._run_batch(at, started)
            started = ()
            if blocked:
                await self._pause(at, blocked)

    async def _run_batch(self, at: int, batch: Sequence[tuple[Call, Step | None]]) -> Blocked | None:
        lives = [
            see_through(self._setting, call, self._entries[n].seq, step) for n, (call, step) in enumerate(batch, at)
        ]
        # One read's failure does not cut off its neighbours: what they have learnt is worth committing.
        ends = [await lives[0]] if len(lives) == 1 else await asyncio.gather(*map(caught, lives))
        for n, end in enumerate(ends, at):
            if isinstance(end, BaseException):
                raise end
            if isinstance(end, Entry):
                self._entries[n] = end
        return next((end for end in ends if isinstance(end, Blocked)), None)

    async def _pause(self, at: int, blocked: Blocked) -> None:
        """Returns only if the question was answered before the pause could be committed."""
        waiting = [entry for entry in self._entries[at:] if not entry.category]
        if len(waiting) > 1 and not blocked.nested:
            plans = [(entry.seq, (await plan(self._setting, entry)).plan) for entry in waiting]
            await self._session.write(calls.ask_ahead, self._lease, plans)
        nested: RunPausedError | None = blocked.nested
        pending = await self._session.write(runs.pause, self._lease, blocked.seq, nested.pending if nested else None)
        if pending is not None:
            self.released = True
            raise nested or paused_by(pending, self._session.store.flag)


def _check_size(reply: Reply) -> None:
    sizes = (len(reply.calls), MAX_CALLS_PER_REPLY, "tool calls"), (len(reply.text or ""), MAX_TEXT_CHARS, "characters")
    for size, limit, unit in sizes:
        if size > limit:
            raise ModelError(
                f"The model's reply has {size:,} {unit}, and the limit is {limit:,}. None of it was recorded or run. "
                "Call again, with instructions to do less at a time."
            )


def _reply_entry(reply: Reply) -> Entry:
    usage = reply.usage or Usage()
    text = storable(reply.text) if reply.text else None if reply.calls else ""
    data = storable(to_json({"native": reply.native})) if reply.native else None
    return Entry(0, "model", text, data, input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)


def _call_entries(asked: Sequence[ToolCall]) -> list[Entry]:
    entries, ids = [], set()
    for call in asked:
        args, problem = read_arguments(call.arguments)
        # Providers refuse a history in which one reply uses an id twice. Mistral wants nine letters and digits.
        call_id = storable(call.id) if call.id and call.id not in ids else _new_call_id()
        name = storable(shorten(call.name, MAX_ID_BYTES))
        ids.add(call_id)
        data = storable(to_json({"unreadable": problem})) if problem else None
        entries.append(Entry(0, "tool", None, data, name, call_id, args))
    return entries


def _new_call_id() -> str:
    return "".join(random.choices(_ID_CHARACTERS, k=9))
