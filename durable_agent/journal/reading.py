"""The methods of `Journal` that only read."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from datetime import datetime
from typing import Literal

from durable_agent import transcript
from durable_agent.checks import check_id, is_count, require
from durable_agent.events import Event
from durable_agent.journal.arguments import (
    check_following,
    check_ids,
    check_limit,
    check_question,
    check_run,
    checked_filter,
)
from durable_agent.journal.queries import (
    calls,
    details,
    feed,
    filters,
    history,
    inbox,
    lists,
    lookups,
    origins,
    summaries,
)
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.storage.store import Store
from durable_agent.records import (
    Attempt,
    Branch,
    CallRef,
    Category,
    Evidence,
    Kind,
    Message,
    Names,
    Note,
    Origin,
    Overview,
    Question,
    Reason,
    Release,
    RunInfo,
    Stats,
    Status,
    TimelineEntry,
    Wait,
)


class Reader(ABC):
    """The read-only half of `Journal`, whose docstring describes `tenant=` and the errors that all methods share."""

    @property
    @abstractmethod
    def _store(self) -> Store: ...

    def runs(
        self,
        *,
        status: Status | None = None,
        kind: Kind | None = None,
        due: bool = False,
        agent: str | None = None,
        thread_id: str | None = None,
        tool: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        search: str | None = None,
        before: str | None = None,
        tenant: Tenant = ...,
        limit: int | None = 100,
    ) -> list[RunInfo]:
        """Return the runs that match all the given filters, newest first. Pruned and erased runs are left out.

        `due=True` keeps the runs that a worker could continue now, and `tool` those that have called that tool. `since`
        and `until` bound the time of creation, and need a time zone. `search` is text in a run's id, thread id, agent,
        title or metadata, in any case.

        For the next page, pass the last run's id as `before`. `limit=None` returns all.
        """
        check_limit(limit)
        check_ids(agent=agent, thread_id=thread_id, tool=tool, before=before, tenant=tenant)
        wanted = lists.Filter(status, agent, thread_id, tool, since, until, search, before, kind, due)
        return self._store.read(lists.runs, wanted, tenant, limit)

    def count_runs(
        self,
        *,
        status: Status | None = None,
        kind: Kind | None = None,
        due: bool = False,
        agent: str | None = None,
        thread_id: str | None = None,
        tool: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        search: str | None = None,
        before: str | None = None,
        tenant: Tenant = ...,
        at_most: int | None = None,
    ) -> int:
        """Count the runs that `runs` would list with these filters, on all its pages. Counting stops at `at_most`."""
        check_limit(at_most, "at_most")
        check_ids(agent=agent, thread_id=thread_id, tool=tool, before=before, tenant=tenant)
        wanted = lists.Filter(status, agent, thread_id, tool, since, until, search, before, kind, due)
        return self._store.read(lists.count, wanted, tenant, at_most)

    def calls(
        self,
        *,
        search: str | None = None,
        tool: str | None = None,
        category: Category | Literal["open"] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        agent: str | None = None,
        thread_id: str | None = None,
        run_id: str | None = None,
        runs: int | None = None,
        has_failed_attempt: bool = False,
        duplicate: bool | None = None,
        before: CallRef | None = None,
        tenant: Tenant = ...,
        limit: int | None = 100,
    ) -> list[TimelineEntry]:
        """Return the calls that match all the given filters, from the last call of the newest run backwards.

        `search` is text in a call's arguments or result, in any case. `category="open"` keeps the calls that have not
        ended. `since` and `until` bound the time at which a call started, and need a time zone. `runs` looks only at
        that many of the newest runs, as `tool_stats` does. `duplicate=True` keeps the calls that reused an earlier
        call's effect, and False leaves them out.

        For the next page, pass the last call's `(run_id, seq)` as `before`. `limit=None` returns all.
        """
        check_limit(limit)
        wanted = calls.Filter(
            search, tool, category, since, until, agent, thread_id, run_id, runs, has_failed_attempt, duplicate, before
        )
        return calls.calls(self._store, checked_filter(wanted, tenant), tenant, limit)

    def count_calls(
        self,
        *,
        search: str | None = None,
        tool: str | None = None,
        category: Category | Literal["open"] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        agent: str | None = None,
        thread_id: str | None = None,
        run_id: str | None = None,
        runs: int | None = None,
        has_failed_attempt: bool = False,
        duplicate: bool | None = None,
        before: CallRef | None = None,
        tenant: Tenant = ...,
        at_most: int | None = None,
    ) -> int:
        """Count the calls that `calls` would list with these filters, on all its pages.

        Counting takes as long as finding the calls, so pass `at_most` to stop early.
        """
        check_limit(at_most, "at_most")
        wanted = calls.Filter(
            search, tool, category, since, until, agent, thread_id, run_id, runs, has_failed_attempt, duplicate, before
        )
        return calls.count(self._store, checked_filter(wanted, tenant), tenant, at_most)

    def names(self, *, tenant: Tenant = ...) -> Names:
        """Return the agents of the newest 10,000 runs and the tools that they have called, to suggest in a filter."""
        check_ids(tenant=tenant)
        return self._store.read(filters.names, tenant)

    def similar_ids(self, run_id: str, *, tenant: Tenant = ...) -> list[str]:
        """Return up to three existing run ids that `run_id` may be a typo of, the likeliest first."""
        check_run(run_id, tenant)
        return self._store.read(lists.similar_ids, run_id, tenant)

    def overview(self, *, tenant: Tenant = ...) -> Overview:
        """Return the number of runs in each status, the number of open questions, and the effects in flight."""
        check_ids(tenant=tenant)
        return self._store.read(summaries.overview, tenant)

    def tool_stats(self, *, runs: int = 1000, tenant: Tenant = ...) -> Stats:
        """Return the outcomes and the latency of each tool, over the newest `runs` runs."""
        require(is_count(runs), "runs", "1 or more", runs)
        check_ids(tenant=tenant)
        return self._store.read(summaries.tool_stats, runs, tenant)

    def run(self, run_id: str, *, tenant: Tenant = ...) -> RunInfo:
        """Return the status and details of one run, even a pruned or erased one. Raises `RunNotFoundError`."""
        check_run(run_id, tenant)
        return self._store.read(lookups.run, run_id, tenant)

    def root(self, run_id: str, *, tenant: Tenant = ...) -> RunInfo:
        """Return the run at the top of this run's tree of sub-agents, which is the only one that can be resumed."""
        check_run(run_id, tenant)
        return self._store.read(details.root, run_id, tenant)

    def tree(self, run_id: str, *, tenant: Tenant = ...) -> list[Branch]:
        """Return the whole tree of sub-agents that this run is in: the root first, and each run before its children."""
        check_run(run_id, tenant)
        return self._store.read(details.tree, run_id, tenant)

    def forks(self, run_id: str, *, tenant: Tenant = ...) -> list[RunInfo]:
        """Return the runs that were forked directly from this one, oldest first."""
        check_run(run_id, tenant)
        return self._store.read(lookups.forks, run_id, tenant)

    def timeline(self, run_id: str, *, tenant: Tenant = ...) -> list[TimelineEntry]:
        """Return a run's prompts, model replies and calls, in order. A pruned or erased run has none."""
        check_run(run_id, tenant)
        return self._store.read(details.timeline, run_id, tenant)

    def origins(self, run_id: str, *, tenant: Tenant = ...) -> list[Origin]:
        """Return the model, instructions and tools behind a run's first reply, and each later change to them."""
        check_run(run_id, tenant)
        return self._store.read(origins.of_run, run_id, tenant)

    def history(self, run_id: str, *, tenant: Tenant = ...) -> list[Message]:
        """Return the messages that the run was given as `history=`, with secret arguments of their calls hidden."""
        check_run(run_id, tenant)
        return self._store.read(details.imported_history, run_id, tenant)

    def notes(self, run_id: str, *, tenant: Tenant = ...) -> list[Note]:
        """Return what happened between the entries of a run's timeline, such as pauses and decisions, in order."""
        check_run(run_id, tenant)
        return self._store.read(details.notes, run_id, tenant)

    def attempts(self, run_id: str, *, tenant: Tenant = ...) -> list[Attempt]:
        """Return every execution of a tool in the run, in the order of the calls."""
        check_run(run_id, tenant)
        return self._store.read(details.attempts, run_id, tenant)

    def events(self, run_id: str, *, after: int = 0, tenant: Tenant = ...) -> Iterator[Event]:
        """Yield a run's events whose `seq` is above `after`, and then wait for new ones.

        The iterator ends when the run completes, is cancelled, or fails with no retry scheduled. It keeps waiting while
        the run is paused.
        """
        check_following(run_id, after, tenant)
        replayed = True
        while True:
            found, over = self._store.read(feed.follow, run_id, after, tenant, replayed)
            yield from found
            if over:
                return
            after, replayed = (found and found[-1].seq) or after, False
            time.sleep(feed.POLL_SECONDS)

    def messages(self, thread_id: str, *, tenant: str | None = None) -> list[Message]:
        """Return a thread's conversation as its next run would see it.

        A thread belongs to one tenant, so here the default `tenant` is None rather than every tenant.
        """
        check_id("thread_id", thread_id)
        check_ids(tenant=tenant)
        return transcript.messages_of(self._store.read(history.of_thread, str(lookups.thread_key(tenant, thread_id))))

    def pending(
        self,
        run_id: str | None = None,
        *,
        tool: str | None = None,
        reason: Reason | None = None,
        agent: str | None = None,
        thread_id: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        search: str | None = None,
        limit: int | None = None,
        after: int | None = None,
        tenant: Tenant = ...,
    ) -> list[Question]:
        """Return the open questions that match all the given filters, oldest first.

        `run_id` keeps the questions that this run or its sub-agents wait for. `since` and `until` bound the time of
        asking, and need a time zone. `search` is text in a question's detail, tool, step, arguments, run id, agent or
        thread id, in any case.

        For the next page, pass the last question's id as `after`. Begin each new listing without it, since on
        PostgreSQL a new question may have a lower id than one that you have seen.
        """
        check_ids(run_id=run_id, tool=tool, agent=agent, thread_id=thread_id, tenant=tenant)
        check_limit(limit)
        check_question("after", 0 if after is None else after)
        wanted = inbox.Filter(tool, reason, agent, thread_id, since, until, search)
        return self._store.read(inbox.pending, run_id, wanted, tenant, limit, after or 0)

    def evidence(self, question_id: int, *, tenant: Tenant = ...) -> Evidence:
        """Return all that bears on a question, open or answered. Raises `DecisionError` if it does not exist."""
        check_question("question_id", question_id)
        check_ids(tenant=tenant)
        return self._store.read(details.evidence, question_id, tenant)

    def waits(self, run_id: str | None = None, *, tenant: Tenant = ...) -> list[Wait]:
        """Return the calls that are waiting for a result or a time: all, or those of one run and its sub-agents."""
        check_ids(run_id=run_id, tenant=tenant)
        return self._store.read(lookups.open_waits, run_id, tenant)

    def releases(self, *, tenant: Tenant = ...) -> list[Release]:
        """Return the audit record of every `release`, oldest first."""
        check_ids(tenant=tenant)
        return self._store.read(lookups.releases, tenant)
