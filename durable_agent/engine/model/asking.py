"""Asks the model for one reply, with a history that fits, and turns that reply into entries."""

import random
import string
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

from durable_agent import clock
from durable_agent.checks import MAX_CALLS_PER_REPLY, MAX_ID_BYTES, MAX_TEXT_CHARS, check_size, require
from durable_agent.engine import observing
from durable_agent.engine.limits import Limits
from durable_agent.engine.model import omissions
from durable_agent.engine.model.history import History, undoing
from durable_agent.engine.model.origins import Origins
from durable_agent.engine.runtime.invoke import call_hook
from durable_agent.engine.setting import Setting
from durable_agent.entries import CallEntry, NoteEntry, ReplyEntry
from durable_agent.errors import ContextOverflowError, ModelError, ModelRefusedError, PermanentError, TransientError
from durable_agent.journal.transitions import runs
from durable_agent.journal.transitions.calls import Turn
from durable_agent.journal.transitions.runs import Claim
from durable_agent.logs import logger
from durable_agent.models.protocol import Model, ModelRequest, Reply, ToolCall
from durable_agent.models.sizes import CHARS_PER_TOKEN
from durable_agent.records import Message, Usage
from durable_agent.text import shorten, storable, to_json
from durable_agent.tools.arguments import read_arguments
from durable_agent.tools.context import ToolContext
from durable_agent.tools.definition import Tool
from durable_agent.tools.spelling import plain_spelling

log = logger(__name__)

_ID_CHARACTERS = string.ascii_letters + string.digits
_NEARLY_FULL = 0.9
_NO_USAGE = Usage()

Instructions = str | Callable[[ToolContext], str | Awaitable[str | None] | None] | None


class Asker:
    """Asks the model during one execution of a run. `output_instructions` say what form its answer must have."""

    def __init__(
        self,
        setting: Setting,
        claim: Claim,
        model: Model,
        instructions: Instructions,
        output_instructions: str | None,
        limits: Limits,
    ) -> None:
        self._setting, self._model, self._entries = setting, model, claim.entries
        self._instructions, self._output_instructions = instructions, output_instructions
        self._history = History(claim.earlier, claim.entries, limits, setting.tools)
        self._schemas = [tool.schema for tool in setting.tools.values()]
        self._origins = Origins(model, self._schemas, setting.deps)
        self._step = sum(entry.kind == "model" for entry in claim.entries)
        self._system: str | None = None
        self._budget = limits.max_context_tokens
        self._fixed_chars = 0
        self._chars_per_token = CHARS_PER_TOKEN

    async def ask(self) -> Turn:
        """Get the next reply, if the limits allow one more. The caller journals it."""
        self._setting.budget.take_step()
        if self._system is None:
            self._system = await self._system_text()
            if self._budget and (last := self._history.last_request()):
                self._calibrate(*last)
        if self._budget:
            await self._stay_within(self._budget)
        compactions = 0
        while True:
            asked_at, began = clock.stamp(), time.perf_counter()
            try:
                reply = await self._reply(self._system)
                break
            except ModelRefusedError:
                if self._setting.thread_id is not None:
                    await self._append(omissions.REFUSAL)
                raise
            except ContextOverflowError as error:
                if await self._halve():
                    compactions += 1
                    continue
                if compactions:  # One oversized prompt must not cost its thread all memory.
                    await self._append(undoing(compactions))
                raise ContextOverflowError(
                    f"{error} No shorter history fits: the prompt, instructions and tools fill the window. "
                    "Call again with a model that has a larger one."
                ) from None
        if self._budget and reply.usage and reply.usage.input_tokens:
            self._calibrate(self._history.chars(), reply.usage.input_tokens)
        if reply.estimated_tokens:
            self._setting.budget.add_estimate(reply.estimated_tokens)
        duration_ms = round((time.perf_counter() - began) * 1000)
        entry = _reply_entry(reply, asked_at, duration_ms)
        self._setting.budget.add(entry)
        self._step += 1
        return self._origins.marked(Turn(entry, _call_entries(reply.calls, self._setting.tools)), reply, self._system)

    async def _reply(self, system: str) -> Reply:
        """Get a reply. If the provider rejects the request, try again without the attachments that may be the cause.

        Such an omission is journaled only once the provider has accepted the request without them.
        """
        try:
            return await self._complete(self._history.request(system))
        except ModelError as rejection:
            for omission, history in self._history.remedies(rejection) if omissions.is_rejection(rejection) else ():
                try:
                    reply = await self._complete(history.request(system))
                except ModelError as error:
                    if omissions.is_rejection(error):
                        continue
                    raise
                words = "Run %r goes on without attachments, since the model took no request with them: %s"
                log.warning(words, self._setting.tenure.run_id, rejection)
                await self._append(omission)
                return reply
            raise

    async def _complete(self, messages: list[Message]) -> Reply:
        session, model = self._setting.session, self._model
        request = ModelRequest(messages, self._schemas, self._step, session.listener, session.streams)
        try:
            with (
                session.backing_off(),
                observing.Watch(self._setting, lambda observer: observer.chat(self._setting, model, request)) as watch,
                session.interruptible(),
            ):
                reply = watch.result = await observing.probe.model(model)(request)
                _check(reply, model)
        except BaseException as error:
            if session.listener:
                session.listener.discard()
            if isinstance(error, TransientError):
                raise ModelError(f"The model failed: {error}", True, error.retry_after) from error
            if isinstance(error, PermanentError):
                raise ModelError(f"The model failed: {error}") from error
            raise
        return self._setting.budget.counted(request, reply)

    async def _system_text(self) -> str:
        given = self._instructions
        if callable(given):
            self._setting.require_deps("its instructions function")
            with self._setting.session.interruptible():
                given = await call_hook(given, None, self._setting.context(0))
            require(isinstance(given, str | None), "What the instructions function returns", "a string", given)
            check_size("instructions", given, MAX_TEXT_CHARS)
        text = "\n\n".join(filter(None, (given, self._output_instructions)))
        if self._budget:
            self._fixed_chars = len(text) + len(str(self._schemas))
        return storable(text)

    def _calibrate(self, history_chars: int, tokens: int) -> None:
        """Update the estimate of characters per token from a request whose tokens the provider has counted."""
        self._chars_per_token = min(max((self._fixed_chars + history_chars) / tokens, 1), CHARS_PER_TOKEN)

    async def _stay_within(self, budget: int) -> None:
        """Compact a nearly full history to half at once, so that the provider's prompt cache is seldom lost."""
        whole, pinned = budget * self._chars_per_token, self._history.pinned_chars
        # Even if the prompt fills the budget, the model must see its latest results to get anywhere.
        room = max(whole - self._fixed_chars - pinned, whole / 5)
        if self._history.chars() - pinned > _NEARLY_FULL * room and (entry := self._history.compaction(int(room / 2))):
            await self._append(entry)

    async def _halve(self) -> bool:
        """Compact the history to half its size or less. Return False if it cannot get shorter."""
        chars = self._history.chars() - self._history.pinned_chars
        while chars > 0:
            chars //= 2
            if entry := self._history.compaction(chars):
                await self._append(entry)
                return True
        return False

    async def _append(self, entry: NoteEntry) -> None:
        self._entries.append(await self._setting.session.write(runs.append, self._setting.tenure, entry))


def _check(reply: Reply, model: object) -> None:
    if not isinstance(reply, Reply):
        raise ModelError(f"{type(model).__name__}.complete must return a Reply, not {type(reply).__name__}.")
    sizes = (len(reply.calls), MAX_CALLS_PER_REPLY, "tool calls"), (len(reply.text or ""), MAX_TEXT_CHARS, "characters")
    for size, limit, unit in sizes:
        if size > limit:
            raise ModelError(
                f"The model's reply has {size:,} {unit}, and the limit is {limit:,}. None of it was recorded or run. "
                "Call again, with instructions to do less at a time."
            )


def _reply_entry(reply: Reply, asked_at: str, duration_ms: int) -> ReplyEntry:
    usage = reply.usage or _NO_USAGE
    return ReplyEntry(
        storable(reply.text) if reply.text else None if reply.calls else "",
        storable(to_json({"native": reply.native})) if reply.native else None,
        started_at=asked_at,
        duration_ms=duration_ms,
        estimated_tokens=reply.estimated_tokens,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cached_tokens,
        cost=None if usage.cost is None else format(usage.cost, "f"),
    )


def _call_entries(asked: Sequence[ToolCall], tools: Mapping[str, Tool[..., Any]]) -> list[CallEntry]:
    entries, ids = [], set()
    for call in asked:
        name = storable(shorten(call.name, MAX_ID_BYTES))
        args, problem = read_arguments(call.arguments)
        if name in tools:
            args = plain_spelling(tools[name].parameters, args)
        # Providers refuse a history in which one reply uses an id twice. Mistral wants nine letters and digits.
        usable = call.id and call.id not in ids and len(call.id) <= MAX_ID_BYTES
        call_id = storable(call.id) if call.id and usable else "".join(random.choices(_ID_CHARACTERS, k=9))
        ids.add(call_id)
        entries.append(CallEntry(name, args, call_id, unreadable=problem and storable(problem)))
    return entries
