"""What a user's message does to the runs of a tree. `journal/transitions/messages.py` has the journal's side."""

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
    """As far as the run's last commit has shown. Its next commit finds a message that has come since."""
    run = setting.session.store.remembered(setting.tenure.run_id)
    return not run or bool(run.unread)


async def read_messages(setting: Setting) -> list[PromptEntry]:
    """Returns those for the root's model. A run below it stops instead, with a `RunCancelledError`."""
    found = await setting.session.write(messages.read, setting.tenure)
    if found is None:
        raise entries.cancelled(setting.tenure.run_id)
    observing.heard(setting, len(found))
    return found


def outcome_of_failed(tx: Transaction, child_id: str) -> Outcome | None:
    """None unless a message is unread. Otherwise the child's failure would keep the model from ever reading it."""
    child = tx.get(RUNS, child_id)
    is_stopped = child and child.unread and child.status == "failed" and messages.stop_child(tx, child)
    return outcome_of_cancelled(tx, child_id) if is_stopped else None


def outcome_of_cancelled(tx: Transaction, child_id: str) -> Outcome:
    """What the parent of a cancelled child is told. If a message has stopped the child, that is what it had done."""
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
