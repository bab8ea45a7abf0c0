"""Finding open questions by filter."""

from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from durable_agent.entries import CallEntry
from durable_agent.journal.queries import filters, lookups
from durable_agent.journal.queries.filters import Condition
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.queries.search import Search
from durable_agent.journal.schema.damage import damage_in
from durable_agent.journal.schema.rows import QuestionRow, Run
from durable_agent.journal.storage.db import Db
from durable_agent.records import Question, Reason


class Filter(NamedTuple):
    """The filters of `Journal.pending`."""

    tool: str | None
    reason: Reason | None
    agent: str | None
    thread_id: str | None
    since: datetime | None
    until: datetime | None
    search: str | None


def pending(
    db: Db, run_id: str | None, wanted: Filter, tenant: Tenant, limit: int | None, after: int
) -> list[Question]:
    search = Search.of(wanted.search)
    where, params = filters.all_of([*_conditions(db, wanted, tenant), ("q.id > :after", {"after": after})])
    if wanted.tool and limit and not search:
        # PostgreSQL assumes that any one tool is rare, but in an outage one tool has all the questions.
        db.follow_indexes()
    found = lookups.open_questions(db, run_id, tenant, where, params, None if search else limit)
    matching = (rows for rows in found if not search or _has(search, *rows[:3]))
    return [lookups.question_of(*rows) for rows in filters.first(matching, limit)]


def _has(search: Search, question: QuestionRow, run: Run, call: CallEntry) -> bool:
    said = question.detail, call.tool, call.step, question.run_id, run.agent, run.thread_id
    return search.is_in(*said) or (not damage_in(call) and search.finds_arguments(call))


def _conditions(db: Db, wanted: Filter, tenant: Tenant) -> Iterator[Condition]:
    filters.check_choice("reason", wanted.reason, Reason)
    yield from filters.of_runs(db, tenant, wanted.agent, wanted.thread_id)
    yield from filters.between("q.asked_at", wanted.since, wanted.until)
    if wanted.tool is not None:
        tools = filters.tools_meant(db, wanted.tool, tenant)
        yield filters.may_have_called(tools)
        yield filters.one_of("e.tool", tools)
    if wanted.reason is not None:
        yield filters.one_of("q.reason", [wanted.reason])
