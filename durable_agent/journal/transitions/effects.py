"""Loading and changing effects. Every change of state goes through `apply`, which follows the rules in `policy.py`."""

from datetime import datetime, timedelta

from durable_agent import policy
from durable_agent.journal.schema.rows import CALLS, EFFECTS, EffectRow
from durable_agent.journal.storage.transaction import Transaction
from durable_agent.journal.transitions import questions, undos
from durable_agent.policy import Effect
from durable_agent.repeats import Identity

_MILLISECOND = timedelta(milliseconds=1)


def apply(
    tx: Transaction, effect: Effect, event: policy.Event, identity: Identity | None = None, by: str | None = None
) -> Effect:
    """Record an event, wake the runs that wait for the effect, and return the changed effect.

    If the event is ignored, `effect` itself is returned. A call that starts an attempt with its own arguments passes
    its `identity`. `by` names whoever reports a success.
    """
    changed = policy.after(effect, event, tx.now)
    if changed is effect:
        return effect
    tx.put(EffectRow.of(changed, tx.get(EFFECTS, effect.key), identity))
    if isinstance(event, policy.Succeeded | policy.AnsweredDone):
        _confirm(tx, changed)
    if effect.is_undo and (told := undos.tell_target(tx, effect, changed)):
        apply(tx, load(tx, told[0]), told[1])
    # After a person's answer, `answers.py` closes the question itself.
    if effect.unsettled and effect.call and not (changed.in_flight or isinstance(event, policy.Answered)):
        if changed.state != policy.DOUBT:
            questions.close(tx, effect.call, *(("done", by) if isinstance(event, policy.Succeeded) else ()))
        elif (effect.state, effect.owner) != (policy.EXECUTING, tx.owner) and (
            question := questions.open_about(tx, effect.call)
        ):
            # The runs that paused while the attempt ran can now try `recover`, or send it again.
            questions.wake_waiters(tx, question)
    return changed


def _confirm(tx: Transaction, done: Effect) -> None:
    """Mark the call as confirmed, which lists it in the `effects` view.

    The call's category cannot serve for that, since the call may go on to wait and then end as "unknown".
    """
    if (call := tx.get(CALLS, done.done_by)) and call.started_at:
        tx.update(call, confirmed_ms=(tx.now - datetime.fromisoformat(call.started_at)) // _MILLISECOND)


def load(tx: Transaction, key: str, likely_none: bool = False) -> Effect:
    """Return the effect as it is stored, or a free one if there is no row."""
    row = tx.get(EFFECTS, key, likely_none)
    return row.effect if row else Effect(key)


def current(tx: Transaction, key: str, likely_none: bool = False) -> Effect:
    """Return the effect after checking on the process that executes it. If that has vanished, record the doubt."""
    effect = load(tx, key, likely_none)
    fate = tx.fate(effect.owner) if effect.in_flight and effect.owner else "alive"
    if policy.has_vanished(effect, fate, tx.now):
        return apply(tx, effect, policy.ProcessDied(is_certain=fate == "dead"))
    return effect._replace(lost=True) if fate == "lost" else effect
