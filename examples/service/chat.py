"""A customer's conversation: how a message gets into it once, and what the customer is shown of it.

The runs of a conversation are numbered, and one is started only when the one before takes no more messages. So a
message has one place to go, and the lines have one order. It is all in the journal, so any process can serve a request.
"""

import asyncio
import hashlib
import itertools
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Literal

from durable_agent import DecisionError, RunCancelledError, RunConflictError, RunNotFoundError, Worker, events
from service.accounts import Account


@dataclass(frozen=True)
class Line:
    """All that a customer's browser is sent. A "status" or "draft" is shown only until something replaces it."""

    kind: Literal["said", "reply", "note", "status", "draft", "discard"]
    text: str = ""
    question: int | None = None
    """The question that the customer's next message answers."""


@dataclass(frozen=True)
class Chat:
    worker: Worker
    customer: Account

    async def say(self, message_id: str, text: str, question: int | None) -> None:
        """Give the agent a message. It is safe to call this again with the same values, also at the same time."""
        worker, journal, tenant = self.worker, self.worker.journal, self.customer.tenant
        key = hashlib.sha256(f"{message_id} {text}".encode()).hexdigest()
        if question is not None:
            await asyncio.to_thread(self._answer, question, text, key)
        latest, keys = await asyncio.to_thread(self._received)
        if key in keys:
            return
        for run_id in map(self._run_id, itertools.count(latest)):
            # Of the messages that try to start a run, one succeeds, and the run's metadata says which.
            with suppress(RunConflictError, RunCancelledError):
                await worker.start(
                    run_id=run_id, prompt=text, thread_id=self.customer.name, tenant=tenant, metadata={"message": key}
                )
            run = await asyncio.to_thread(journal.run, run_id, tenant=tenant)
            if run.metadata.get("message") == key or await worker.send(run_id, text, id=key, tenant=tenant):
                return

    def _answer(self, question_id: int, text: str, key: str) -> None:
        """Does nothing unless this customer may answer that question now. The text is then sent as a message."""
        journal, tenant = self.worker.journal, self.customer.tenant
        with suppress(DecisionError):
            question = journal.evidence(question_id, tenant=tenant).question
            if question.reason == "input" and question.thread_id == self.customer.name:
                journal.resolve(question_id, "answer", result=text, by=self.customer.name, note=key, tenant=tenant)

    def _received(self) -> tuple[int, set[object]]:
        """The number of the latest run, and the keys of the messages that became a prompt, were sent, or answered."""
        journal, tenant = self.worker.journal, self.customer.tenant
        runs = journal.runs(thread_id=self.customer.name, tenant=tenant, limit=None)
        notes = [note for run in runs for note in journal.notes(run.run_id, tenant=tenant)]
        keys = {run.metadata.get("message") for run in runs}
        keys |= {note.data["id"] for note in notes if note.kind == "message"}
        keys |= {note.data["note"] for note in notes if note.kind == "decision"}
        return max(len(runs), 1), keys

    async def follow(self, number: int, after: int) -> AsyncIterator[tuple[str | None, Line]]:
        """The lines after position `after` of run `number`, for ever. Each that is journaled comes with its place."""
        journal, tenant = self.worker.journal, self.customer.tenant
        while not await self._exists(number):
            await asyncio.sleep(0.25)
        while True:
            # This is asked first, since the run may still add lines up to the moment that the next one starts.
            run_id, has_next = self._run_id(number), await self._exists(number + 1)
            if not after:
                after = 1
                for prompt in (await asyncio.to_thread(journal.timeline, run_id, tenant=tenant))[:1]:
                    yield f"{number}.1", Line("said", prompt.content or "")
            async with aclosing(self.worker.events(run_id, after=after, tenant=tenant)) as followed:
                async for event in followed:
                    after = event.seq or after
                    if line := await self._line(event):
                        yield f"{number}.{after}" if event.seq else None, line
            if has_next:
                number, after = number + 1, 0
            else:
                await asyncio.sleep(0.25)

    async def _line(self, event: events.Event) -> Line | None:
        """Events are written for operators, so nothing of one reaches the customer unless it is picked here."""
        match event:
            case events.MessageSent():
                return Line("said", event.text)
            case events.TextDelta():
                return Line("draft", event.text)
            case events.TextDiscarded():
                return Line("discard")
            case events.ModelReplied(text=str(text)) if text.strip():
                return Line("reply", text)
            case events.CallStarted(tool="ask_user"):
                return Line("reply", event.args["question"])
            case events.CallStarted(tool="refund"):
                return Line("status", f"Refunding {event.args['order_id']}…")
            case events.CallFinished(outcome=done) if done.tool == "ask_user" and done.usable:
                return Line("said", done.observation)
            case events.CallFinished(outcome=done) if done.tool == "refund" and done.usable and not done.duplicate_of:
                # The receipt comes from the journal, so it is right whatever the model goes on to say.
                return Line("note", f"Refund paid: ${done.args['amount']} for {done.args['order_id']}")
            case events.RunPaused(questions=[first, *_]):
                asked = await asyncio.to_thread(self.worker.journal.evidence, first, tenant=self.customer.tenant)
                if asked.question.reason == "input":
                    return Line("status", "Waiting for your answer.", first)
                return Line("status", "A supervisor is looking at your refund. The outcome will appear here.")
            case events.RunFailed():
                return Line("status", "Something went wrong on our side. If no answer follows, please write again.")
            case events.RunCancelled():
                return Line("note", "We have stopped working on this request.")
        return None

    async def _exists(self, number: int) -> bool:
        try:
            await asyncio.to_thread(self.worker.journal.run, self._run_id(number), tenant=self.customer.tenant)
        except RunNotFoundError:
            return False
        return True

    def _run_id(self, number: int) -> str:
        # Run ids are journal-wide, so each holds the tenant too.
        return f"{self.customer.tenant}.{self.customer.name}.{number}"
