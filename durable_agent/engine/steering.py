"""What a user's message does to a run and its child runs. `journal/transitions/messages.py` is the journal's side."""

from durable_agent import transcript
from durable_agent.engine import observing
from durable_agent.engine.model import digest
from durable_agent.engine.setting import Setting
from durable_agent.entries import OVERTAKEN, Outcome, PromptEntry
from durable_agent.journal.queries import history
from durable_agent.journal.schema.rows import RUNS
from durable_agent.journal.storage.batch import afterwards
from durable_agent.journal.storage.db import Db
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import entries, messages

_REPORT_CHARS = 8000


def may_have_message(setting: Setting) -> bool:
    """Return True unless the run's last commit showed no unread message. The next commit finds any newer one."""
    run = setting.session.store.remembered(setting.tenure.run_id)
    return not run or bool(run.unread)


async def read_messages(setting: Setting) -> list[PromptEntry]:
    """Return the unread messages for the root run's model. A child run raises `RunCancelledError` instead."""
    found = await setting.session.write(messages.read, setting.tenure)
    if found is None:
        raise entries.cancelled(setting.tenure.run_id)
    observing.heard(setting, len(found))
    return found


def outcome_of_failed(tx: Transaction, child_id: str) -> Outcome | None:
    """Stop a failed child if a message is unread, and return what its parent is told. Otherwise return None.

    The child's failure would fail its parent too, whose model would then never read the message.
    """
    child = tx.get(RUNS, child_id)
    is_stopped = child and child.unread and child.status == "failed" and messages.stop_child(tx, child)
    return outcome_of_cancelled(tx, child_id) if is_stopped else None


def outcome_of_cancelled(tx: Transaction, child_id: str) -> Outcome:
    """Return what the parent of a cancelled child is told. After a message, that lists the child's effects."""
    if not ((child := tx.get(RUNS, child_id)) and child.unread):
        said = "The sub-agent was cancelled before it finished. It may have done a part of its task."
        return transcript.reported("unknown", said)

    def report(db: Db) -> Outcome:
        [calls] = history.calls_below(db, [child_id])
        acted = [call for call in calls if (call.effect and call.attempts) or call.duplicate_of]
        told = [transcript.undone(call, "It no longer holds.") if call.undo == "undone" else call for call in acted]
        done = digest.effects(told, _REPORT_CHARS)
        so_far = "\n".join(["Its calls with side effects until then:", *done]) if done else "It has had no effect."
        return transcript.reported("not-run", f"{OVERTAKEN} this task was stopped before it was finished. {so_far}")

    return afterwards(report)
