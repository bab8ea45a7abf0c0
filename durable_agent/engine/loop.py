"""The ReAct loop: ask the model, see its calls through, and again until it answers."""

import asyncio
from collections.abc import Sequence
from typing import Any

from durable_agent import transcript
from durable_agent.engine import observing
from durable_agent.engine.asking import Asker
from durable_agent.engine.call import Blocked, see_through
from durable_agent.engine.output import InvalidAnswer
from durable_agent.engine.planning import Call, plan
from durable_agent.engine.session import caught
from durable_agent.engine.setting import Setting
from durable_agent.errors import ModelError, RunPausedError, paused_by
from durable_agent.journal import calls, runs
from durable_agent.journal.calls import Step, Turn
from durable_agent.journal.runs import Claim
from durable_agent.records import RunResult
from durable_agent.text import storable
from durable_agent.transcript import Entry

_ANSWER_ATTEMPTS = 3


class Loop:
    def __init__(self, setting: Setting, claim: Claim) -> None:
        self._setting, self._limits = setting, setting.definition.limits
        self._session, self._lease = setting.session, setting.lease
        self._asker = Asker(setting, claim)
        self._claim, self._entries = claim, claim.entries
        kinds = [entry.kind for entry in claim.entries]
        self._steps, self._calls = kinds.count("model"), kinds.count("tool")
        self._used = transcript.total_usage(claim.entries)
        self._invalid_answers = 0
        self.released = False

    async def run(self, agent: str | None = None) -> RunResult[Any]:
        with observing.RunWatch(agent, self._setting, self._claim):
            return await self._run()

    async def _run(self) -> RunResult[Any]:
        # Only the last reply can have open calls.
        first = len(self._entries)
        while self._entries[first - 1].kind == "tool":
            first -= 1
        await self._finish_calls(first, ())
        while True:
            self._limits.check_before_reply(self._lease.run_id, self._steps, self._used)
            turn = await self._asker.ask(self._steps)
            self._steps += 1
            self._used += turn.reply.usage
            if turn.calls:
                await self._finish_calls(len(self._entries) + 1, await self._record(turn))
            elif result := await self._take_answer(turn):
                return result

    async def _take_answer(self, turn: Turn) -> RunResult[Any] | None:
        try:
            output = self._setting.definition.output.read(turn.reply.content or "")
        except InvalidAnswer as invalid:
            words = f"Your answer is not valid: {invalid}. Answer again, with only JSON of the schema you were given."
            self._entries += await self._session.write(
                runs.reject, self._lease, turn, Entry(0, "prompt", storable(words))
            )
            self._invalid_answers += 1
            if self._invalid_answers < _ANSWER_ATTEMPTS:
                return None
            raise ModelError(
                f"The model's last {_ANSWER_ATTEMPTS} answers do not fit output_type: {invalid}. "
                "Call again for more tries, perhaps with a simpler type or another model."
            ) from None
        self._session.answered(output)
        self._entries.append(await self._session.write(runs.complete, self._lease, turn))
        self.released = True
        return transcript.result_of(self._lease.run_id, self._entries, output)

    async def _record(self, turn: Turn) -> list[tuple[Call, Step]]:
        """Journal a reply, and with it the first step of the calls that start at once."""
        first = turn.calls[: self._next_batch(turn.calls, 0, self._calls)]
        planned = [await plan(self._setting, call) for call in first]
        reply, steps = await self._session.write(calls.record_reply, self._lease, turn, [call.plan for call in planned])
        self._entries += [reply, *(step.call for step in steps)]
        self._calls += len(steps)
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
                calls_before = self._calls - (len(entries) - at)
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
                observing.ended(self._setting, end)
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
