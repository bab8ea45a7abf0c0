"""`Journal`, with its methods that open or change a journal. The methods that only read are in `reading.py`."""

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, timedelta
from types import EllipsisType
from typing import Any, Self, get_args

from durable_agent import clock
from durable_agent.checks import MAX_JSON_CHARS, check_id, check_size, is_count, require
from durable_agent.errors import JournalError
from durable_agent.journal.arguments import (
    check_ids,
    check_question,
    check_run,
)
from durable_agent.journal.queries.lookups import Tenant
from durable_agent.journal.reading import Reader
from durable_agent.journal.retention import backup, erase, prune
from durable_agent.journal.retention.receipts import database_of
from durable_agent.journal.schema import formats
from durable_agent.journal.schema.keys import Key
from durable_agent.journal.storage.locations import Location, locate
from durable_agent.journal.storage.store import Store
from durable_agent.journal.storage.writer import journal_errors
from durable_agent.journal.transitions import answers, cancellations, forks, messages, releases, undoing, waits
from durable_agent.records import (
    CallRef,
    Decision,
    Encryption,
    Question,
    Release,
    Removal,
    RunInfo,
)
from durable_agent.text import storable
from durable_agent.tools.results import encode


class Journal(Reader):
    """A handle on a journal, through which a program inspects runs and answers their questions.

    `location` is the path of a SQLite file or a SQLAlchemy URL. A missing journal is created, unless `create` is False.
    If `key` or DURABLE_AGENT_KEY is set, a new journal is encrypted with that key, and an existing one must already be.

    All methods block, and any thread may call them. By default a method sees every tenant. `tenant="name"` confines it
    to one tenant, and `tenant=None` to the runs that have none. A run outside that scope is treated as missing.

    Any method raises `InvalidInputError` for a bad argument, and `JournalError` if the journal cannot be opened, read
    or written. A method that is given the id of a missing run raises `RunNotFoundError`.
    """

    def __init__(self, location: Location, *, create: bool = True, key: str | bytes | None = None) -> None:
        self._name, self._key = locate(location), Key.given(key)
        self._closed = False
        self._opening = threading.Lock()
        self._open()
        try:
            with journal_errors(self._held.backend):
                revision = self._held.backend.revision()
            if revision is None and create:
                self._held.prepare()
            elif revision is None or (self._key and revision == formats.REVISIONS[-1]):
                self._held.read(lambda db: None)  # This read raises if the journal is missing or the key is wrong.
        except BaseException:
            self.close()
            raise

    @property
    def flag(self) -> str:
        """The `--journal ...` option that names this journal on the command line."""
        return self._held.flag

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
        """Answer a question, and return it. Its run goes on when a worker or its program next resumes it.

        The question's `reason` says which decisions it takes:

            "unknown-outcome"              "done", "retry", "skip" or "abandon"
            "approval", "repeat", "undo"   "approve" or "deny"
            "input"                        "answer"

        `result` becomes the call's result. It is optional with "done" and required with "answer". With "approve",
        `args` replaces all of the call's arguments. The model reads `message`, while `by` and `note` are only for the
        audit record. Pass the `version` of the `Question` that the person saw, and the answer is refused if the
        question has changed since.

        Giving the same answer twice changes nothing. Raises `DecisionError` if the question does not exist, has another
        answer, or cannot take this decision now.
        """
        check_question("question_id", question_id)
        require(decision in get_args(Decision), "decision", "one of " + ", ".join(get_args(Decision)), decision)
        takes_result = decision in ("done", "answer")
        require(result is None or takes_result, "result", 'left out unless the decision is "done" or "answer"', result)
        is_blank = result is None or (isinstance(result, str) and not result.strip())
        require(decision != "answer" or not is_blank, "result", "the answer to the question", result)
        require(args is None or decision == "approve", "args", 'left out unless the decision is "approve"', decision)
        check_ids(version=version, tenant=tenant)
        message, by, note = _words(message=message, by=by, note=note)
        given = None if args is None else _as_sent(args)
        answer = answers.Answer(decision, None if result is None else encode(result), message, by, note, given, version)
        return self._store.write(answers.resolve, question_id, answer, tenant)

    def send(self, run_id: str, text: str, *, id: str | None = None, tenant: Tenant = ...) -> bool:
        """Send a message from its user to an agent's run. No new effect starts until the model has read it.

        Returns False if the run has ended, and True otherwise. Sending again with the same `id` changes nothing and
        returns the same value. Raises `RunConflictError` for the run of a sub-agent, a workflow or a single tool.
        """
        check_run(run_id, tenant)
        check_ids(id=id)
        require(isinstance(text, str) and text.strip(), "text", "a message that is not blank", text)
        [text] = map(str, _words(text=text))
        return self._store.write(messages.send, run_id, text, id, tenant)

    def deliver(self, run_id: str, name: str, result: Any = None, *, tenant: Tenant = ...) -> bool:
        """Give a run the result that one of its calls waits for under `name`, or will wait for later.

        Returns False if the run already has a result of that name, the run has ended, or the wait is over. Raises
        `InvalidInputError` if several of the run's sub-agents wait for that name.
        """
        check_run(run_id, tenant)
        check_id("name", name)
        return self._store.write(waits.deliver, run_id, name, None if result is None else encode(result), tenant)

    def cancel(self, run_id: str, *, undo: bool = False, tenant: Tenant = ...) -> None:
        """End a run and its sub-agents for good.

        An effect in flight still finishes and is recorded, and a doubt stays open as a question. With `undo=True`, a
        worker or the next call of the run then undoes the run's effects. That also works for a run that has ended.

        Raises `RunConflictError` for a completed run without `undo`, and with `undo` for a sub-agent's run or one that
        was pruned or erased.
        """
        check_run(run_id, tenant)
        require(isinstance(undo, bool), "undo", "True or False", undo)
        self._store.write(undoing.request if undo else cancellations.cancel, run_id, tenant)

    def fork(self, run_id: str, seq: int, new_run_id: str, *, tenant: Tenant = ...) -> RunInfo:
        """Queue and return a new run that shares this run's history up to the entry at `seq`, and goes on from there.

        Neither run repeats an effect of the other without asking a person. Forking again with the same arguments
        changes nothing. Raises `InvalidInputError`, which lists the positions that work, if the run cannot be forked at
        `seq`. Raises `RunConflictError` if it cannot be forked at all, or if `new_run_id` names other work.
        """
        check_run(run_id, tenant)
        check_id("new_run_id", new_run_id)
        require(is_count(seq), "seq", "the position of an entry in the timeline, a whole number", seq)
        return self._store.write(forks.fork, run_id, seq, new_run_id, tenant)

    def prune(
        self, older_than: timedelta, *, tenant: Tenant = ..., dry_run: bool = False, receipts: object = None
    ) -> Removal:
        """Remove the runs that finished at least `older_than` ago, and return how much was removed.

        Their ids, keys and doubts are kept, so they still block duplicates. `dry_run=True` only counts. If tools use
        `transaction=`, pass their SQLAlchemy engine as `receipts` to remove its settled receipts of that age too.
        """
        is_age = isinstance(older_than, timedelta) and older_than >= timedelta(0)
        require(is_age, "older_than", "a timedelta of zero or more, such as timedelta(days=90)", older_than)
        check_ids(tenant=tenant)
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
        """Remove the content of one run, one thread or a whole tenant from the disk, and return how much was removed.

        Sub-agents and forks are erased too, and unfinished runs are cancelled. Duplicates of the erased effects stay
        blocked. For a thread that belongs to a tenant, pass `tenant` as well. `dry_run=True` only counts. If tools use
        `transaction=`, pass their SQLAlchemy engine as `receipts` to remove the results from its receipts too.

        Raises `RunNotFoundError` if nothing matches, `RunBusyError` while one of the runs is executing, and
        `RunConflictError` for a sub-agent's run. It also refuses while one of the runs has an effect in doubt.
        """
        # A None that stands for a missing id is refused here, so it never widens to the whole tenant.
        named = {name: value for name, value in (("run_id", run_id), ("thread_id", thread_id)) if value is not ...}
        for name, value in named.items():
            check_id(name, value)
        check_ids(tenant=tenant)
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
        """Allow the effect of the call at `seq` to happen again, under a new idempotency key.

        Returns the audit record, which holds `by` and `note`. `dry_run=True` makes the checks and changes nothing.
        Raises `DecisionError` if the call holds no key, its effect is not settled, or another run still waits for that
        effect.
        """
        check_run(run_id, tenant)
        require(is_count(seq) and seq < 2**31, "seq", "the position of a call in the timeline, a whole number", seq)
        by, note = _words(by=by, note=note)
        return self._store.write(releases.release, CallRef(run_id, seq), by, note, tenant, dry_run)

    def backup(self, path: str | os.PathLike[str], *, tenant: Tenant = ...) -> None:
        """Write a consistent snapshot of the journal to a new SQLite file, while runs go on.

        Raises `InvalidInputError` if the file exists or its folder does not.
        """
        is_path = isinstance(path, str | os.PathLike) and os.fspath(path).strip() and "\0" not in os.fspath(path)
        require(is_path and "://" not in os.fspath(path), "path", "the name of a new file, such as backup.db", path)
        check_ids(tenant=tenant)
        backup.back_up(self._store.backend, os.path.abspath(os.path.expanduser(path)), tenant)

    def migrate(self, *, tenant: Tenant = ...) -> tuple[str, str]:
        """Upgrade the journal to the format of this version, and return the names of the formats before and after.

        `tenant` must be left out, since all tenants share one format.
        """
        require(tenant is ..., "tenant", "left out, since all tenants share the journal's format", tenant)
        store, current = self._store, formats.REVISIONS[-1]
        with journal_errors(store.backend):
            found = store.backend.revision()
        if found != current:
            store.prepare()
        return found or current, current

    @staticmethod
    def encrypt(
        location: Location,
        *,
        key: str | bytes | None = None,
        old_key: str | bytes | None = None,
        receipts: object = None,
        progress: Callable[[int, int], object] | None = None,
    ) -> Encryption:
        """Encrypt a plain journal with `key`, or move an encrypted one from `old_key` to `key`.

        The keys default to DURABLE_AGENT_KEY and DURABLE_AGENT_OLD_KEY. If tools use `transaction=`, pass their
        SQLAlchemy engine as `receipts` to encrypt its receipts too. `progress(done, total)` is called with counts of
        rows. Returns what was done. If the operation is interrupted, call it again.
        """
        require(progress is None or callable(progress), "progress", "fn(done, total)", progress)
        from durable_agent.journal.retention import encryption  # It needs SQLAlchemy and cryptography.

        return encryption.encrypt(locate(location), key, old_key, database_of(receipts), progress or (lambda *_: None))

    def close(self) -> None:
        """Close this handle, as leaving a `with` block does. Using it afterwards raises `JournalError`."""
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
        """Open the store. A forked process opens its own, as it has neither its parent's writer thread nor its name."""
        self._held = Store.open(self._name, self._key)
        self._finalizer = weakref.finalize(self, self._held.release)


def store_of(journal: Journal) -> Store:
    """Return the store of an open journal, for the engine's own use."""
    return journal._store


def hold(journal: Journal | Location) -> Store:
    """Return the store behind whatever was passed as `journal=`. The caller must release it."""
    return journal._store.hold() if isinstance(journal, Journal) else Store.open(locate(journal), Key.given(None))


def _as_sent(args: Mapping[str, Any]) -> str:
    from durable_agent.tools import given  # It needs pydantic, which reading a journal does not.

    return given.as_sent(args)


def _words(**given: str | None) -> list[str | None]:
    """Check these free-text arguments, and return them in a form that both databases can store."""
    for name, words in given.items():
        require(isinstance(words, str | None), name, "a string", words)
        check_size(name, words, MAX_JSON_CHARS)
    return [words and storable(words) for words in given.values()]
