"""Checks for the arguments that many of `Journal`'s methods share. Each raises `InvalidInputError`."""

from durable_agent.checks import check_id, is_count, require
from durable_agent.journal.queries import calls
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.records import CallRef


def check_following(run_id: str, after: int, tenant: Tenant) -> None:
    """Check the arguments for following a run's events."""
    check_run(run_id, tenant)
    require(is_count(after, 0) and after < 2**31, "after", "the seq of the last event seen, a whole number", after)


def check_run(run_id: str, tenant: Tenant) -> None:
    check_id("run_id", run_id)
    check_ids(tenant=tenant)


def check_question(field: str, value: int) -> None:
    require(is_count(value, 0) and value < 2**63, field, "the id of a question, a whole number", value)


def check_limit(limit: int | None, field: str = "limit") -> None:
    require(limit is None or is_count(limit), field, "1 or more, or None for all", limit)


def checked_filter(wanted: calls.Filter, tenant: Tenant) -> calls.Filter:
    """Check a filter for calls, and return it with `before` as a `CallRef`."""
    check_ids(tool=wanted.tool, agent=wanted.agent, thread_id=wanted.thread_id, run_id=wanted.run_id, tenant=tenant)
    check_limit(wanted.runs, "runs")
    require(
        isinstance(wanted.has_failed_attempt, bool), "has_failed_attempt", "True or False", wanted.has_failed_attempt
    )
    require(isinstance(wanted.duplicate, bool | None), "duplicate", "True, False or None", wanted.duplicate)
    if (last := wanted.before) is None:
        return wanted
    is_ref = isinstance(last, tuple | list) and len(last) == 2 and is_count(last[1]) and last[1] < 2**31
    require(is_ref, "before", "the (run_id, seq) of the last call on the page before", last)
    check_id("before", last[0])
    return wanted._replace(before=CallRef(*last))


def check_ids(**ids: object) -> None:
    """Check each of the ids that was given. None and `...` stand for one that was left out."""
    for name, value in ids.items():
        if value is not None and value is not ...:
            check_id(name, value)
