"""Transitions that give a run a user's message, and hand that message to its model.

A message is journaled as a note when it is sent, and becomes a prompt when the model is about to read it. In between,
the root and every run below it are marked `unread`. An intent is committed under its run's lock, so it either comes
before that mark or sees it, and `actions.decide` starts no call of a marked run.
"""

import hashlib
import json
from collections.abc import Iterator

from durable_agent import actions, policy, transcript
from durable_agent.entries import CallEntry, PromptEntry
from durable_agent.errors import CodeChangedError, RunConflictError
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.schema.rows import (
    LINEAGE,
    MESSAGE_BY_ID,
    MESSAGES_OF_RUN,
    OPEN_CALLS,
    PROMPTS_OF_RUN,
    UNREAD_MESSAGES,
    Message,
    Run,
)
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import cancellations, effects, entries, family, questions, waits
from durable_agent.journal.transitions.entries import Tenure
from durable_agent.text import storable, to_json


def send(tx: Transaction, run_id: str, text: str, message_id: str | None, tenant: Tenant) -> bool:
    """Send a message to a run and its forks. Return False if the run has ended without getting it."""
    run = entries.run_of(tx, run_id, tenant)
    _check_takes_messages(run)
    if _has(tx, run, message_id):
        return True
    if run.is_over or run.undoing:
        return False
    tx.each([run, *_forks_of(tx, run)], lambda each: _give(tx, each.run_id, text, message_id))
    return True


def pass_on(tx: Transaction, source: Run, seq: int, fork_id: str) -> None:
    """Give a new fork the messages that its history, which is the source's up to `seq`, does not show."""
    for note, _ in _not_read_by(tx, source, seq):
        said = json.loads(note.data)
        _give(tx, fork_id, said["text"], said["id"])


def _not_read_by(tx: Transaction, run: Run, seq: int) -> Iterator[tuple[Message, int | None]]:
    """Yield each message that the run had not read by `seq`, with the position at which it did later, if any."""
    if run.forked_from and seq < (point := run.forked_at or 0):
        # The run has only copies of the prompts in between, without their notes.
        above = _not_read_by(tx, entries.run_of(tx, run.forked_from), seq)
        yield from ((note, at) for note, at in above if at and at <= point)
    prompts = iter(tx.find(PROMPTS_OF_RUN, run.run_id))
    for note in tx.find(MESSAGES_OF_RUN, run.run_id):
        text = _as_prompt(note).content
        at = next((prompt.seq for prompt in prompts if prompt.seq > note.seq and prompt.content == text), None)
        if not at or at > seq:
            yield note, at


def _as_prompt(note: Message) -> PromptEntry:
    return PromptEntry(storable(json.loads(note.data)["text"]))


def _forks_of(tx: Transaction, run: Run) -> list[Run]:
    """Return the run's forks, their forks, and so on."""
    members = tx.find(LINEAGE, run.lineage) if run.lineage else []
    forks, level = [], [run]
    while level:
        sources = {source.run_id for source in level}
        level = [member for member in members if member.forked_from in sources]
        forks += level
    return forks


def _has(tx: Transaction, run: Run, message_id: str | None) -> bool:
    return bool(message_id and tx.find(MESSAGE_BY_ID, (run.run_id, _hash(run.run_id, message_id))))


def _hash(run_id: str, message_id: str | None) -> str | None:
    """Hash a message's id together with its run's, since every run may have a message with an id such as "1"."""
    both = f"{run_id}\0{message_id}".encode(errors="surrogatepass")
    return hashlib.sha256(both).hexdigest()[:32] if message_id else None


def _give(tx: Transaction, run_id: str, text: str, message_id: str | None) -> None:
    run = entries.run_of(tx, run_id)
    if run.is_over or run.undoing or _has(tx, run, message_id):
        return
    said = to_json({"text": text, "id": message_id})
    entries.append(tx, run_id, Message(said, _hash(run_id, message_id), is_unread=1))
    tx.each(family.tree(tx, run), lambda member: None if member.is_over else _interrupt(tx, member.run_id))
    if run.status == "failed":
        family.make_due(tx, run, tx.stamp)


def _check_takes_messages(run: Run) -> None:
    if run.parent_run_id:
        raise RunConflictError(f"Run {run.run_id!r} is a sub-agent's, so nothing was sent. Send it to {run.root!r}.")
    if run.kind != "agent":
        raise RunConflictError(
            f"Run {run.run_id!r} has no model that could read a message, so nothing was sent. "
            "To stop it, cancel it. To give it a result that it waits for, deliver that."
        )


def _interrupt(tx: Transaction, run_id: str) -> None:
    """Mark the run as having an unread message, and end the calls that certainly are not running.

    The run's owner settles the other calls. The sender of a message does not own the run, so unlike `undoing._stop`
    this cannot end a call that has been attempted and does not wait.
    """
    run = entries.run_of(tx, run_id)
    tx.update(run, unread=run.unread + 1)
    if run.status == "paused":
        family.make_due(tx, run, tx.stamp)

    def end(call: CallEntry) -> None:
        if call.waiting or not call.attempts:
            never_ran = transcript.reported(actions.OVERTAKEN.category, actions.OVERTAKEN.message)
            outcome = waits.outcome(tx, call) if call.waiting else never_ran
            assert outcome
            entries.end_call(tx, call.ref, outcome)
        if call.effect:
            # Otherwise an equal call of another run would send this one's arguments, if a person has ordered a retry.
            effects.apply(tx, effects.load(tx, call.effect), policy.CallDropped(call.ref))
        if (question := questions.open_about(tx, call.ref)) and question.reason != "unknown-outcome":
            questions.close(tx, call.ref)

    tx.each([call for call in tx.find(OPEN_CALLS, run_id) if not call.is_engines], end)


def has_come_during(tx: Transaction, tenure: Tenure) -> bool:
    """Return whether a message that is still unread was sent after this owner took the run."""
    run = entries.run_of(tx, tenure.run_id)
    return bool(run.unread and not run.parent_run_id and tx.find(UNREAD_MESSAGES, run.run_id)[-1].seq > tenure.since)


def stop_child(tx: Transaction, child: Run) -> bool:
    """Cancel a sub-agent's run and return True, unless its tree has an unsettled effect.

    With such an effect, the root's model would go on and might ask for it again.
    """

    def holds_doubt(run: Run) -> bool:
        begun = [str(call.effect) for call in tx.find(OPEN_CALLS, run.run_id) if call.effect and call.attempts]
        return any(tx.each(begun, lambda key: effects.load(tx, key).unsettled))

    if any(tx.each((run for run in family.tree(tx, child) if not run.is_over), holds_doubt)):
        return False
    cancellations.cancel(tx, child.run_id, ...)
    return True


def read(tx: Transaction, tenure: Tenure) -> list[PromptEntry] | None:
    """Add the unread messages to the history of a run that has no open call, and return them.

    Only the root's model reads messages. A sub-agent's run is cancelled instead, and None is returned.
    """
    run = entries.fence(tx, tenure)
    if not run.unread:
        return []
    if run.parent_run_id:
        if not stop_child(tx, run):
            raise CodeChangedError(
                f"Run {run.run_id!r} has an effect in doubt that its code no longer reaches, and a message cannot be "
                "read before that is settled. Resume it with code that reaches all of its steps, or cancel it."
            )
        return None
    tx.update(run, unread=0)
    unread = [tx.update(note, is_unread=0) for note in tx.find(UNREAD_MESSAGES, run.run_id)]
    questions.stop_waiting(tx, run.run_id)  # A call that the message has ended may have shared another run's doubt.
    return [entries.append(tx, run.run_id, _as_prompt(note)) for note in unread]
