"""The commands that look after the journal: `prune`, `erase`, `release`, `backup` and `migrate`.

Those that cannot be undone say what they would do, and then ask.
"""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import click

from durable_agent import InvalidInputError, Journal, clock
from durable_agent.cli.confirming import confirm, dry_run_option, yes_option
from durable_agent.cli.options import (
    Tenant,
    as_text,
    journal_option,
    json_option,
    run_argument,
    tenant_option,
    user,
)
from durable_agent.cli.output import as_json_text, print_json, say, tell
from durable_agent.cli.timeline import call_text
from durable_agent.records import Release, Removal
from durable_agent.text import plural
from durable_agent.typed_times import parse_moment
from durable_agent.wording import moment

_Plan = TypeVar("_Plan", Removal, Release)


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that every command which cannot be undone has."""
    return yes_option(dry_run_option(tenant_option(json_option(journal_option(command)))))


def _engine_for(context: click.Context, _: click.Parameter, url: str | None) -> object:
    if url is None:
        return None
    from sqlalchemy import NullPool, create_engine, exc

    try:
        engine = create_engine(url, poolclass=NullPool)
        if engine.dialect.name == "sqlite" and not os.path.isfile(engine.url.database or ""):
            raise FileNotFoundError  # Connecting would create it, and the real receipts would be left as they are.
        engine.connect().close()
    except (exc.SQLAlchemyError, ImportError, OSError, ValueError) as error:
        raise click.BadParameter(
            f"No database was reached with that SQLAlchemy URL ({type(error).__name__})."
        ) from None
    return engine


receipts_option = click.option(
    "--receipts", metavar="URL", callback=_engine_for, help="Also the receipts of transaction= in this database."
)


@click.command()
@click.option("--older-than", metavar="WHEN", required=True, help="A span such as 90d, or a time (UTC).")
@receipts_option
@_guarded
def prune(journal: Journal, older_than: str, tenant: Tenant, receipts: object, **flags: bool) -> None:
    """Remove old, finished runs. Their keys still block repeats."""
    cutoff = parse_moment("--older-than", older_than)
    if cutoff > clock.now():
        raise InvalidInputError(f"--older-than is in the future: {moment(cutoff)}. Times are UTC without an offset.")

    def act(dry_run: bool) -> Removal:
        # The cutoff that was shown must not move while a person thinks it over.
        return journal.prune(max(clock.now() - cutoff, timedelta(0)), tenant=tenant, dry_run=dry_run, receipts=receipts)

    def words(plan: Removal) -> str:
        return f"{plural(plan.runs, 'run')}{_of(tenant)} that finished before {moment(cutoff)}{_details(plan)}"

    _carry_out(act, ("remove", "Removed"), words, **flags)


@click.command()
@run_argument(required=False)
@click.option("--thread", metavar="ID", help="Every run of this conversation.")
@receipts_option
@_guarded
def erase(
    journal: Journal, run_id: str | None, thread: str | None, tenant: Tenant, receipts: object, **flags: bool
) -> None:
    """Wipe the content of a run, a thread or a tenant.

    With --tenant alone, it wipes that whole tenant. Repeats stay blocked.
    """
    if (run_id, thread, tenant) == (None, None, ...) or None not in (run_id, thread):
        raise InvalidInputError("Say what to erase: one run, or --thread ID, or --tenant NAME alone.")

    def act(dry_run: bool) -> Removal:
        named, talk = ... if run_id is None else run_id, ... if thread is None else thread
        return journal.erase(named, thread_id=talk, tenant=tenant, dry_run=dry_run, receipts=receipts)

    def words(plan: Removal) -> str:
        which = f" named {run_id!r}" if run_id else f" in thread {thread!r}" if thread else ""
        return f"{plural(plan.runs, 'run')}{which}{_of(tenant)}{_details(plan)}"

    _carry_out(act, ("erase", "Erased"), words, **flags)


@click.command()
@run_argument()
@click.argument("seq", type=int)
@click.option("--note", callback=as_text, help="Why, for the record.")
@_guarded
def release(journal: Journal, run_id: str, seq: int, note: str | None, tenant: Tenant, **flags: bool) -> None:
    """Let the effect of a call happen again.

    SEQ is the call's number in the run's timeline.
    """

    def act(dry_run: bool) -> Release:
        return journal.release(run_id, seq, by=user(), note=note, tenant=tenant, dry_run=dry_run)

    def words(plan: Release) -> str:
        calls = (call_text(e.tool, e.args) for e in journal.timeline(plan.run_id) if e.seq == plan.seq)
        return (
            f"the key of {next(calls, plan.tool)}, call {plan.seq} of run {plan.run_id!r}. "
            "The next equal call has the effect a second time."
        )

    _carry_out(act, ("release", "Released"), words, **flags)


@click.command()
@click.argument("path")
@tenant_option
@json_option
@journal_option
def backup(journal: Journal, path: str, tenant: Tenant, as_json: bool) -> None:
    """Copy the journal to a new file, while runs go on."""
    journal.backup(path, tenant=tenant)
    path = os.path.abspath(os.path.expanduser(path))
    size = os.path.getsize(path)
    say(as_json_text({"path": path, "bytes": size}) if as_json else f"Wrote {path} ({size:,} bytes).")


@click.command()
@json_option
@journal_option
def migrate(journal: Journal, as_json: bool) -> None:
    """Bring the journal to this version's format."""
    before, after = journal.migrate()
    if as_json:
        print_json({"before": before, "after": after})
    else:
        say(f"The journal is up to date, in format {after}." if before == after else f"Migrated {before} to {after}.")


def _carry_out(
    act: Callable[[bool], _Plan],
    verbs: tuple[str, str],
    words: Callable[[_Plan], str],
    *,
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    """Show the plan and get consent, unless `yes` is set, and then act and report.

    `act(dry_run)` does the work, and `words` describes its result. `verbs` is a pair such as ("erase", "Erased").
    """
    if dry_run or not yes:
        plan = act(True)
        if not as_json:
            tell(f"This would {verbs[0]} {words(plan)}")
        if dry_run or plan == Removal():
            if as_json:
                print_json({"done": False, "plan": plan})
            return
        confirm(plan, as_json)
    done = act(False)
    if as_json:
        print_json({"done": True, "plan": done})
    else:
        tell(f"{verbs[1]} {words(done)}")


def _of(tenant: Tenant) -> str:
    return "" if tenant is ... else f" of tenant {tenant!r}"


def _details(plan: Removal) -> str:
    counts = {
        "Forks among them": plan.forks,
        "Steps": plan.entries,
        "Calls kept to block repeats": plan.calls_kept,
        "Unfinished runs ended for good": plan.cancelled,
        "Copies in other runs": plan.copies,
    }
    return "." + "".join(f" {name}: {number:,}." for name, number in counts.items() if number)
