"""Works out the state of a call, which can depend on its run and its process as well as on its own record."""

from collections.abc import Iterable

from durable_agent import wording
from durable_agent.inspector.visit import Visit
from durable_agent.records import RunInfo, TimelineEntry


def may_stand(call: TimelineEntry) -> bool:
    """Return whether this call has, or may have, an effect in the world that has not been undone."""
    may_have_happened = call.category in (None, "ok", "empty-result", "unknown") and not call.duplicate_of
    return bool(call.idempotency_key) and may_have_happened and not call.undoes and call.undo != "undone"


def fate(call: TimelineEntry, run: RunInfo, may_act: bool) -> str:
    """Return the state of a call in one word. A side effect that succeeded is "took-effect", to tell it from a read."""
    state = wording.call_state(call, run.status, may_act=may_act)
    if call.undo in ("undone", "unknown") and not call.duplicate_of:
        return "undone" if call.undo == "undone" else "maybe-undone"
    return "took-effect" if call.idempotency_key and state in ("ok", "empty-result") else state


def depends_on_process(call: TimelineEntry, run: RunInfo) -> bool:
    """Return whether the call's state depends on whether a process that has lost its run is still alive."""
    return wording.call_state(call, run.status, may_act=True) != wording.call_state(call, run.status)


def may_act(visit: Visit, calls: Iterable[tuple[TimelineEntry, RunInfo]]) -> set[tuple[str, int]]:
    """Return the run id and seq of each effect that a process may still finish.

    The journal is read only if that matters for one of these calls.
    """
    if not any(depends_on_process(call, run) for call, run in calls):
        return set()
    in_flight = visit.journal.overview(tenant=visit.user.tenant).in_flight
    return {(effect.run_id, effect.seq) for effect in in_flight if effect.alive}
