"""`Journal`: what a program or an operator can ask of a journal."""

import os
import threading
import time
import weakref
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime, timedelta
from types import EllipsisType
from typing import Any, Self, get_args

from durable_agent import clock, transcript
from durable_agent.checks import MAX_JSON_CHARS, check_id, check_size, is_count, require
from durable_agent.errors import JournalError
from durable_agent.events import Event
from durable_agent.journal.queries import calls, details, feed, filters, history, inbox, lists, lookups, summaries
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.retention import backup, erase, prune
from durable_agent.journal.retention.receipts import database_of
from durable_agent.journal.schema import formats
from durable_agent.journal.storage.locations import Location, locate
from durable_agent.journal.storage.store import Store
from durable_agent.journal.storage.writer import journal_errors
from durable_agent.journal.transitions import answers, cancellations, messages, releases, undoing, waits
from durable_agent.records import (
    Attempt,
    Branch,
    CallRef,
    Category,
    Decision,
    Evidence,
    Kind,
    Message,
    Names,
    Note,
    Overview,
    Question,
    Reason,
    Release,
    Removal,
    RunInfo,
    Stats,
    Status,
    TimelineEntry,
    Wait,
)
from durable_agent.text import storable
from durable_agent.tools.results import encode


class Journal:
    """A journal, by path or SQLAlchemy URL. Its methods block, and any thread may call them.

    A missing journal is created unless `create` is False. `tenant=` confines a method to one tenant, and
    `tenant=None` to the runs that have none.
    """

    def __init__(self, location: Location, *, create: bool = True) -> None:
        self._name = locate(location)
        self._closed = False
        self._opening = threading.Lock()
        self._open()
        try:
            with journal_errors(self._held.backend):
                blank = self._held.backend.revision() is None
            if blank and create:
                self._held.prepare()
            elif blank:
                self._held.read(lambda db: None)  # It raises, and says what is missing.
        except BaseException:
            self.close()
            raise

    @property
    def flag(self) -> str:
        """The option that names this journal on the command line."""
        return self._held.flag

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
        _check_limit(limit)
        _check_ids(agent=agent, thread_id=thread_id, tool=tool, before=before, tenant=tenant)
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
        _check_limit(at_most, "at_most")
        _check_ids(agent=agent, thread_id=thread_id, tool=tool, before=before, tenant=tenant)
        wanted = lists.Filter(status, agent, thread_id, tool, since, until, search, before, kind, due)
        return self._store.read(lists.count, wanted, tenant, at_most)

    def calls(
        self,
        *,
        search: str | None = None,
        tool: str | None = None,
        category: Category | None = None,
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
        _check_limit(limit)
        wanted = calls.Filter(
            search, tool, category, since, until, agent, thread_id, run_id, runs, has_failed_attempt, duplicate, before
        )
        return calls.calls(self._store, _checked(wanted, tenant), tenant, limit)

    def count_calls(
        self,
        *,
        search: str | None = None,
        tool: str | None = None,
        category: Category | None = None,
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
        _check_limit(at_most, "at_most")
        wanted = calls.Filter(
            search, tool, category, since, until, agent, thread_id, run_id, runs, has_failed_attempt, duplicate, before
        )
        return calls.count(self._store, _checked(wanted, tenant), tenant, at_most)

    def names(self, *, tenant: Tenant = ...) -> Names:
        """The agents that have runs, and the tools that they have called."""
        _check_ids(tenant=tenant)
        return self._store.read(filters.names, tenant)

    def similar_ids(self, run_id: str, *, tenant: Tenant = ...) -> list[str]:
        """Up to three run ids that this one may be a slip for, the likeliest first."""
        _check_run(run_id, tenant)
        return self._store.read(lists.similar_ids, run_id, tenant)

    def overview(self, *, tenant: Tenant = ...) -> Overview:
        _check_ids(tenant=tenant)
        return self._store.read(summaries.overview, tenant)

    def tool_stats(self, *, runs: int = 1000, tenant: Tenant = ...) -> Stats:
        """Outcomes and latency for each tool, over this many of the newest runs."""
        require(is_count(runs), "runs", "1 or more", runs)
        _check_ids(tenant=tenant)
        return self._store.read(summaries.tool_stats, runs, tenant)

    def run(self, run_id: str, *, tenant: Tenant = ...) -> RunInfo:
        _check_run(run_id, tenant)
        return self._store.read(lookups.run, run_id, tenant)

    def root(self, run_id: str, *, tenant: Tenant = ...) -> RunInfo:
        """The run at the top of this one's tree of sub-agents. Only that one can be resumed."""
        _check_run(run_id, tenant)
        return self._store.read(details.root, run_id, tenant)

    def tree(self, run_id: str, *, tenant: Tenant = ...) -> list[Branch]:
        """The whole tree that this run is in, from its root, with each run before its sub-agents."""
        _check_run(run_id, tenant)
        return self._store.read(details.tree, run_id, tenant)

    def timeline(self, run_id: str, *, tenant: Tenant = ...) -> list[TimelineEntry]:
        _check_run(run_id, tenant)
        return self._store.read(details.timeline, run_id, tenant)

    def history(self, run_id: str, *, tenant: Tenant = ...) -> list[Message]:
        """The messages that the run was given as `history=`, without the secrets among their calls' arguments."""
        _check_run(run_id, tenant)
        return self._store.read(details.imported_history, run_id, tenant)

    def notes(self, run_id: str, *, tenant: Tenant = ...) -> list[Note]:
        """What happened between the entries of the timeline, in the same order of `seq`."""
        _check_run(run_id, tenant)
        return self._store.read(details.notes, run_id, tenant)

    def attempts(self, run_id: str, *, tenant: Tenant = ...) -> list[Attempt]:
        """Each execution of a tool in the run, in the order of the calls."""
        _check_run(run_id, tenant)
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
        _check_ids(tenant=tenant)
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
        _check_ids(run_id=run_id, tool=tool, agent=agent, thread_id=thread_id, tenant=tenant)
        _check_limit(limit)
        _check_question("after", 0 if after is None else after)
        wanted = inbox.Filter(tool, reason, agent, thread_id, since, until, search)
        return self._store.read(inbox.pending, run_id, wanted, tenant, limit, after or 0)

    def evidence(self, question_id: int, *, tenant: Tenant = ...) -> Evidence:
        """All that bears on a question, open or answered."""
        _check_question("question_id", question_id)
        _check_ids(tenant=tenant)
        return self._store.read(details.evidence, question_id, tenant)

    def resolve(
        self,
        question_id: int,
        decision: Decision,
        *,
        result: Any = None,
        args: Mapping[str, Any] | None = None,
        message: str | None = None,
        by: str | None = None,
        note: str | None = None,
        version: str | None = None,
        tenant: Tenant = ...,
    ) -> Question:
        """Answer a question. The model reads `result` and `message`; `by` and `note` are for the record.

        With `args`, "approve" lets the call run with these arguments in place of all its own. With the `version` of the
        `Question` that a person was shown, the answer is refused if the question has changed since.
        """
        _check_question("question_id", question_id)
        require(decision in get_args(Decision), "decision", "one of " + ", ".join(get_args(Decision)), decision)
        takes_result = decision in ("done", "answer")
        require(result is None or takes_result, "result", 'left out unless the decision is "done" or "answer"', result)
        is_blank = result is None or (isinstance(result, str) and not result.strip())
        require(decision != "answer" or not is_blank, "result", "the answer to the question", result)
        require(args is None or decision == "approve", "args", 'left out unless the decision is "approve"', decision)
        _check_ids(version=version, tenant=tenant)
        message, by, note = _words(message=message, by=by, note=note)
        given = None if args is None else _as_sent(args)
        answer = answers.Answer(decision, None if result is None else encode(result), message, by, note, given, version)
        return self._store.write(answers.resolve, question_id, answer, tenant)

    def send(self, run_id: str, text: str, *, id: str | None = None, tenant: Tenant = ...) -> bool:
        """Give an agent's run a message from its user. No new effect starts until its model has read that.

        Returns False if the run has ended. Sending again with the same `id` changes nothing, and gives the same answer.
        """
        _check_run(run_id, tenant)
        _check_ids(id=id)
        require(isinstance(text, str) and text.strip(), "text", "a message that is not blank", text)
        [text] = map(str, _words(text=text))
        return self._store.write(messages.send, run_id, text, id, tenant)

    def waits(self, run_id: str | None = None, *, tenant: Tenant = ...) -> list[Wait]:
        """The calls that have parked their runs: all of them, or those of one run and its sub-agents."""
        _check_ids(run_id=run_id, tenant=tenant)
        return self._store.read(lookups.open_waits, run_id, tenant)

    def deliver(self, run_id: str, name: str, result: Any = None, *, tenant: Tenant = ...) -> bool:
        """Give a run the result that it waits for, or will. False if it has one already, or it is too late."""
        _check_run(run_id, tenant)
        check_id("name", name)
        return self._store.write(waits.deliver, run_id, name, None if result is None else encode(result), tenant)

    def cancel(self, run_id: str, *, undo: bool = False, tenant: Tenant = ...) -> None:
        """End a run for good. An effect in flight finishes and is recorded, and a doubt stays open.

        With `undo`, the run may also have ended. A worker, or the next call of the run, then undoes its effects.
        """
        _check_run(run_id, tenant)
        require(isinstance(undo, bool), "undo", "True or False", undo)
        self._store.write(undoing.request if undo else cancellations.cancel, run_id, tenant)

    def prune(
        self, older_than: timedelta, *, tenant: Tenant = ..., dry_run: bool = False, receipts: object = None
    ) -> Removal:
        """Remove runs that finished at least this long ago. Their ids, keys and doubts still block repeats.

        `receipts` is the engine of tools with `transaction=`, whose settled receipts of that age are removed too.
        """
        is_age = isinstance(older_than, timedelta) and older_than >= timedelta(0)
        require(is_age, "older_than", "a timedelta of zero or more, such as timedelta(days=90)", older_than)
        _check_ids(tenant=tenant)
        now = clock.now()
        cutoff = now - min(older_than, now - datetime.min.replace(tzinfo=UTC))
        return prune.prune(self._store, clock.stamp(cutoff), tenant, dry_run, database_of(receipts))

    def erase(
        self,
        run_id: str | EllipsisType = ...,
        *,
        thread_id: str | EllipsisType = ...,
        tenant: Tenant = ...,
        dry_run: bool = False,
        receipts: object = None,
    ) -> Removal:
        """Remove the content of a run, a thread or a whole tenant from the disk. Repeats stay blocked.

        `receipts` is the engine of tools with `transaction=`, whose receipts then lose their results too.
        """
        # A None that stands for a missing id is refused here, so it never widens to the whole tenant.
        named = {name: value for name, value in (("run_id", run_id), ("thread_id", thread_id)) if value is not ...}
        for name, value in named.items():
            check_id(name, value)
        _check_ids(tenant=tenant)
        is_one = len(named) == 1 or (not named and isinstance(tenant, str))
        require(is_one, "What to erase", "one run_id, one thread_id or one tenant", named)
        target = erase.Target(named.get("run_id"), named.get("thread_id"), tenant)
        return erase.erase(self._store, target, dry_run, database_of(receipts))

    def release(
        self,
        run_id: str,
        seq: int,
        *,
        by: str | None = None,
        note: str | None = None,
        tenant: Tenant = ...,
        dry_run: bool = False,
    ) -> Release:
        """Let the effect of this call happen again, under a new key. `by` and `note` are for the record."""
        _check_run(run_id, tenant)
        require(is_count(seq) and seq < 2**31, "seq", "the position of a call in the timeline, a whole number", seq)
        by, note = _words(by=by, note=note)
        return self._store.write(releases.release, CallRef(run_id, seq), by, note, tenant, dry_run)

    def releases(self, *, tenant: Tenant = ...) -> list[Release]:
        """The audit record of `release`, oldest first."""
        _check_ids(tenant=tenant)
        return self._store.read(lookups.releases, tenant)

    def backup(self, path: str | os.PathLike[str], *, tenant: Tenant = ...) -> None:
        """Write the journal as of one moment to a new file, while runs go on."""
        is_path = isinstance(path, str | os.PathLike) and os.fspath(path).strip() and "\0" not in os.fspath(path)
        require(is_path and "://" not in os.fspath(path), "path", "the name of a new file, such as backup.db", path)
        _check_ids(tenant=tenant)
        backup.back_up(self._store.backend, os.path.abspath(os.path.expanduser(path)), tenant)

    def migrate(self, *, tenant: Tenant = ...) -> tuple[str, str]:
        """Bring the journal to this version's format. Returns the format before and after."""
        require(tenant is ..., "tenant", "left out, since all tenants share the journal's format", tenant)
        store, current = self._store, formats.REVISIONS[-1]
        with journal_errors(store.backend):
            found = store.backend.revision()
        if found != current:
            store.prepare()
        return found or current, current

    def close(self) -> None:
        self._closed = True
        if self._finalizer.detach() and self._held.pid == os.getpid():
            self._held.release(close=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Journal({self._held.backend.location!r})"

    @property
    def _store(self) -> Store:
        if self._closed:
            raise JournalError(f"{self!r} is closed. Keep it open while it is in use, or open another.")
        if self._held.pid != os.getpid():
            with self._opening:
                if self._held.pid != os.getpid():
                    self._open()
        return self._held

    def _open(self) -> None:
        """A forked child has neither its parent's writer thread nor its name, so it opens its own."""
        self._held = Store.open(self._name)
        self._finalizer = weakref.finalize(self, self._held.release)


def store_of(journal: Journal) -> Store:
    """For the engine's own use, while the journal is open."""
    return journal._store


def hold(journal: Journal | Location) -> Store:
    """The store behind whatever was passed as `journal=`, held for the caller to release."""
    return journal._store.hold() if isinstance(journal, Journal) else Store.open(locate(journal))


def check_following(run_id: str, after: int, tenant: Tenant) -> None:
    _check_run(run_id, tenant)
    require(is_count(after, 0) and after < 2**31, "after", "the seq of the last event seen, a whole number", after)


def _check_run(run_id: str, tenant: Tenant) -> None:
    check_id("run_id", run_id)
    _check_ids(tenant=tenant)


def _check_question(field: str, value: int) -> None:
    require(is_count(value, 0) and value < 2**63, field, "the id of a question, a whole number", value)


def _check_limit(limit: int | None, field: str = "limit") -> None:
    require(limit is None or is_count(limit), field, "1 or more, or None for all", limit)


def _checked(wanted: calls.Filter, tenant: Tenant) -> calls.Filter:
    _check_ids(tool=wanted.tool, agent=wanted.agent, thread_id=wanted.thread_id, run_id=wanted.run_id, tenant=tenant)
    _check_limit(wanted.runs, "runs")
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


def _as_sent(args: Mapping[str, Any]) -> str:
    from durable_agent.tools import given  # It needs pydantic, which reading a journal does not.

    return given.as_sent(args)


def _words(**given: str | None) -> list[str | None]:
    for name, words in given.items():
        require(isinstance(words, str | None), name, "a string", words)
        check_size(name, words, MAX_JSON_CHARS)
    return [words and storable(words) for words in given.values()]


def _check_ids(**ids: object) -> None:
    for name, value in ids.items():
        if value is not None and value is not ...:
            check_id(name, value)
