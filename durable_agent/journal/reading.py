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
        """The newest runs first. For the next page, give the last one's id as `before`."""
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
        """How many `runs` has on all its pages. Counting stops at `at_most`."""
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
        """Calls across runs, from the last call of the newest run backwards.

        `search` is any text in a call's arguments or result, in any case. `runs` keeps to that many of the newest runs,
        as `tool_stats` does. For the next page, give the last call's `(run_id, seq)` as `before`.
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
        """How many `calls` has on all its pages. Counting stops at `at_most`, and takes as long as finding them."""
        check_limit(at_most, "at_most")
        wanted = calls.Filter(
            search, tool, category, since, until, agent, thread_id, run_id, runs, has_failed_attempt, duplicate, before
        )
        return calls.count(self._store, checked_filter(wanted, tenant), tenant, at_most)

    def names(self, *, tenant: Tenant = ...) -> Names:
        """For suggestions: the agents of the newest 10,000 runs, and the tools that those have called."""
        check_ids(tenant=tenant)
        return self._store.read(filters.names, tenant)

    def similar_ids(self, run_id: str, *, tenant: Tenant = ...) -> list[str]:
        """Up to three run ids that this one may be a slip for, the likeliest first."""
        check_run(run_id, tenant)
        return self._store.read(lists.similar_ids, run_id, tenant)

    def overview(self, *, tenant: Tenant = ...) -> Overview:
        check_ids(tenant=tenant)
        return self._store.read(summaries.overview, tenant)

    def tool_stats(self, *, runs: int = 1000, tenant: Tenant = ...) -> Stats:
        """Outcomes and latency for each tool, over this many of the newest runs."""
        require(is_count(runs), "runs", "1 or more", runs)
        check_ids(tenant=tenant)
        return self._store.read(summaries.tool_stats, runs, tenant)

    def run(self, run_id: str, *, tenant: Tenant = ...) -> RunInfo:
        check_run(run_id, tenant)
        return self._store.read(lookups.run, run_id, tenant)

    def root(self, run_id: str, *, tenant: Tenant = ...) -> RunInfo:
        """The run at the top of this one's tree of sub-agents. Only that one can be resumed."""
        check_run(run_id, tenant)
        return self._store.read(details.root, run_id, tenant)

    def tree(self, run_id: str, *, tenant: Tenant = ...) -> list[Branch]:
        """The whole tree that this run is in, from its root, with each run before its sub-agents."""
        check_run(run_id, tenant)
        return self._store.read(details.tree, run_id, tenant)

    def forks(self, run_id: str, *, tenant: Tenant = ...) -> list[RunInfo]:
        """The runs that were forked from this one, oldest first."""
        check_run(run_id, tenant)
        return self._store.read(lookups.forks, run_id, tenant)

    def timeline(self, run_id: str, *, tenant: Tenant = ...) -> list[TimelineEntry]:
        check_run(run_id, tenant)
        return self._store.read(details.timeline, run_id, tenant)

    def origins(self, run_id: str, *, tenant: Tenant = ...) -> list[Origin]:
        """The model, instructions and tools behind the run's first reply, and behind each reply where they changed."""
        check_run(run_id, tenant)
        return self._store.read(origins.of_run, run_id, tenant)

    def history(self, run_id: str, *, tenant: Tenant = ...) -> list[Message]:
        """The messages that the run was given as `history=`, without the secrets among their calls' arguments."""
        check_run(run_id, tenant)
        return self._store.read(details.imported_history, run_id, tenant)

    def notes(self, run_id: str, *, tenant: Tenant = ...) -> list[Note]:
        """What happened between the entries of the timeline, in the same order of `seq`."""
        check_run(run_id, tenant)
        return self._store.read(details.notes, run_id, tenant)

    def attempts(self, run_id: str, *, tenant: Tenant = ...) -> list[Attempt]:
        """Each execution of a tool in the run, in the order of the calls."""
        check_run(run_id, tenant)
        return self._store.read(details.attempts, run_id, tenant)

    def events(self, run_id: str, *, after: int = 0, tenant: Tenant = ...) -> Iterator[Event]:
        """A run's events above `after`, then new ones as they come, until it completes, fails or is cancelled."""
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
        """A conversation as its next run would see it. A thread belongs to one tenant."""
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
        """The open questions, oldest first: all, or those of one run and its sub-agents.

        `after` is the last id of the page before. Begin each listing without it, since on PostgreSQL a new question may
        have a lower id than one that you have seen.
        """
        check_ids(run_id=run_id, tool=tool, agent=agent, thread_id=thread_id, tenant=tenant)
        check_limit(limit)
        check_question("after", 0 if after is None else after)
        wanted = inbox.Filter(tool, reason, agent, thread_id, since, until, search)
        return self._store.read(inbox.pending, run_id, wanted, tenant, limit, after or 0)

    def evidence(self, question_id: int, *, tenant: Tenant = ...) -> Evidence:
        """All that bears on a question, open or answered."""
        check_question("question_id", question_id)
        check_ids(tenant=tenant)
        return self._store.read(details.evidence, question_id, tenant)

    def waits(self, run_id: str | None = None, *, tenant: Tenant = ...) -> list[Wait]:
        """The calls that have parked their runs: all of them, or those of one run and its sub-agents."""
        check_ids(run_id=run_id, tenant=tenant)
        return self._store.read(lookups.open_waits, run_id, tenant)

    def releases(self, *, tenant: Tenant = ...) -> list[Release]:
        """The audit record of `release`, oldest first."""
        check_ids(tenant=tenant)
        return self._store.read(lookups.releases, tenant)
