"""The `status` command, which sums up what needs a person and what does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import click

from durable_agent import Journal, JournalError, RunInfo
from durable_agent.cli.advice import command, suggest, with_app
from durable_agent.cli.exits import NEEDS_A_PERSON, describe, exit_code
from durable_agent.cli.options import Tenant, journal_option, json_option, tenant_option, tenant_words, unknown_tenant
from durable_agent.cli.output import print_json, say, state, tell, width
from durable_agent.cli.timeline import call_text
from durable_agent.records import RESUMABLE, InFlight, Overview, Status, is_completion
from durable_agent.text import plural, shorten
from durable_agent.wording import ago, asks, awaited

_SHOWN = 3
_LONGEST_TEXT = 100


@dataclass(frozen=True)
class _Item:
    """One case of a concern: its run, a summary, and the command to run next."""

    run_id: str
    summary: str
    command: str


@dataclass(frozen=True)
class _Concern:
    """One kind of trouble: how much there is of it, its first few cases, and a command for all of them."""

    kind: Literal[
        "damaged", "questions", "overdue", "lost", "orphaned", "crashed", "failed", "stranded", "answered", "calls"
    ]
    count: int
    title: str
    first: list[_Item]
    command: str


@click.command()
@tenant_option
@json_option
@journal_option
def status(journal: Journal, tenant: Tenant, as_json: bool) -> None:
    """Say what needs a person, and exit with 3 if anything does."""
    overview = journal.overview(tenant=tenant)
    counts = {name: overview.counts.get(name, 0) for name in get_args(Status)}
    stopped: tuple[Status, ...] = ("crashed", "failed", "paused")
    try:
        # Of the many paused runs, only those that could go on matter here.
        stuck = [journal.runs(status=name, due=name == "paused", limit=None, tenant=tenant) for name in stopped]
    except JournalError as error:
        # A monitor with no key for an encrypted journal still gets the counts, but no verdict.
        if as_json:
            print_json({"counts": counts, "error": describe(error)})
            click.get_current_context().exit(exit_code(error))
        _print_counts(counts)
        raise
    damaged = [run for runs in stuck for run in runs if _is_damaged(run)]
    stuck = [[run for run in runs if not _is_damaged(run)] for runs in stuck]
    crashed, failed, answered = ([run for run in runs if run.kind in RESUMABLE] for runs in stuck)
    calls = [run for runs in stuck for run in runs if run.kind == "tool"]
    given_up = [run for run in failed if not run.due_at]
    nameless = [run for run in answered if run.agent is None]
    parked = _parked(journal, tenant) if counts["paused"] else []
    found = [
        _damage(journal, damaged, tenant),
        *_concerns(journal, overview, crashed, given_up, nameless, calls, tenant),
    ]
    concerns = [concern for concern in found if concern.count]
    healthy = {
        "effects_in_flight": sum(
            effect.state == "executing" and effect.fate == "alive" for effect in overview.in_flight
        ),
        "queued": counts["queued"],
        "answered": len(answered) - len(nameless),
        "to_be_retried": len(failed) - len(given_up),
    }
    if as_json:
        summary = {"needs_a_person": bool(concerns), "counts": counts, "concerns": concerns, "healthy": healthy}
        print_json({**summary, "parked": parked})
    elif not concerns and (warning := unknown_tenant(journal, tenant)):
        say(warning)
    else:
        _print_counts(counts)
        for concern in concerns:
            _print_concern(concern)
        _print_healthy(journal, healthy, parked, bool(concerns))
    if concerns:
        click.get_current_context().exit(NEEDS_A_PERSON)


def _is_damaged(run: RunInfo) -> bool:
    return bool(run.damage) or (run.error or "").startswith("DamagedValueError:")


def _damage(journal: Journal, damaged: Sequence[RunInfo], tenant: Tenant) -> _Concern:
    """Return the concern about runs that a damaged value has stopped.

    Its commands erase nothing, because the value may belong to another run, such as an earlier one of the thread.
    """
    return _Concern(
        "damaged",
        len(damaged),
        f"{plural(len(damaged), 'run')} stopped by a damaged value: put it back and resume, or erase its run",
        [
            _Item(run.run_id, str(run.error), with_app(journal, "resume", run_id=journal.root(run.run_id).run_id))
            for run in damaged[:_SHOWN]
        ],
        command(journal, "runs", *tenant_words(tenant)),
    )


def _parked(journal: Journal, tenant: Tenant) -> list[_Item]:
    """Return an item for each root run that waits only for a time or a result."""
    waits = journal.waits(tenant=tenant)
    if not waits:
        return []
    paused = {run.run_id: run for run in journal.runs(status="paused", limit=None, tenant=tenant)}

    def top(run_id: str) -> str:
        parent = paused[run_id].parent_run_id if run_id in paused else None
        return top(parent) if parent else run_id

    asking = {top(question.run_id) for question in journal.pending(tenant=tenant)}
    first = {top(wait.run_id): wait for wait in reversed(waits)}
    return [
        _Item(run_id, f"{wait.tool} waits {awaited(wait)}", command(journal, "show", run_id=run_id))
        for run_id, wait in reversed(first.items())
        if run_id in paused and run_id not in asking and not paused[run_id].is_due
    ]


def _concerns(
    journal: Journal,
    overview: Overview,
    crashed: Sequence[RunInfo],
    failed: Sequence[RunInfo],
    nameless: Sequence[RunInfo],
    calls: Sequence[RunInfo],
    tenant: Tenant,
) -> list[_Concern]:
    """Return every kind of concern except damage, including those with a count of zero."""
    whose, kinds = tenant_words(tenant), {run.kind for run in failed}
    of_kind = ["--kind", *kinds] if len(kinds) == 1 else []
    stranded = [run for run in failed if (run.error or "").startswith("CodeChangedError:")]
    failed = [run for run in failed if not (run.error or "").startswith("CodeChangedError:")]

    def item(run_id: str, summary: str, line: str | None = None) -> _Item:
        root = journal.root(run_id)
        summary = f"{root.title} {root.damage}" if root.damage else summary
        return _Item(root.run_id, summary, line or command(journal, "show", run_id=root.run_id))

    def resume(run_id: str) -> str:
        return with_app(journal, "resume", run_id=run_id)

    def failures(kind: Literal["failed", "stranded"], runs: Sequence[RunInfo], advice: str) -> _Concern:
        return _Concern(
            kind,
            len(runs),
            f"{plural(len(runs), 'failed run')} {advice}",
            [item(run.run_id, shorten(run.error or "", _LONGEST_TEXT), resume(run.run_id)) for run in runs[:_SHOWN]],
            command(journal, "runs", "--status", "failed", *of_kind, *whose),
        )

    def effect_item(effect: InFlight) -> _Item:
        call = shorten(call_text(effect.tool, effect.args), _LONGEST_TEXT)
        return item(effect.run_id, f"{call}, started {ago(effect.started_at)} in {effect.owner}")

    # An effect in doubt is either being settled by its run, or counted with that run or its question.
    executing = [effect for effect in overview.in_flight if effect.state != "doubt"]
    overdue = [effect for effect in executing if effect.fate == "alive" and effect.state == "overdue"]
    lost = [effect for effect in executing if effect.fate == "lost"]
    orphaned = [effect for effect in executing if not effect.alive]
    return [
        _Concern(
            "questions",
            overview.questions,
            plural(overview.questions, "open question"),
            [
                item(
                    asked.run_id,
                    asked.detail
                    if asked.damage
                    else f"{asks(asked)} Asked {ago(asked.asked_at)}"
                    if is_completion(asked)
                    else f"{asks(asked)} "
                    f"{shorten(call_text(asked.tool, asked.args, asked.step), _LONGEST_TEXT)}"
                    f", asked {ago(asked.asked_at)}",
                    command(journal, "resolve", asked.id),
                )
                for asked in journal.pending(limit=_SHOWN, tenant=tenant)
            ],
            command(journal, "pending", *whose),
        ),
        _Concern(
            "overdue",
            len(overdue),
            f"{plural(len(overdue), 'effect')} still running past the deadline: wait, or end the process",
            list(map(effect_item, overdue[:_SHOWN])),
            command(journal, "runs", "--status", "paused", *whose),
        ),
        _Concern(
            "lost",
            len(lost),
            f"{plural(len(lost), 'effect')} whose process is out of touch and may still act: do not repeat it by hand",
            list(map(effect_item, lost[:_SHOWN])),
            command(journal, "runs", *whose),
        ),
        _Concern(
            "orphaned",
            len(orphaned),
            f"{plural(len(orphaned), 'effect')} whose process died: continuing its run settles it or asks you",
            list(map(effect_item, orphaned[:_SHOWN])),
            command(journal, "runs", "--status", "crashed", *whose),
        ),
        _Concern(
            "crashed",
            len(crashed),
            f"{plural(len(crashed), 'crashed run')}: safe to resume",
            [
                item(run.run_id, f"{_whose(run)}last active {ago(run.updated_at)}", resume(run.run_id))
                for run in crashed[:_SHOWN]
            ],
            with_app(journal, "resume", "--all", *whose),
        ),
        failures("failed", failed, "that no worker will retry: fix the cause and resume, or cancel"),
        failures(
            "stranded",
            stranded,
            "waiting for code that can continue it: start a worker or resume with that code, or cancel",
        ),
        _Concern(
            "answered",
            len(nameless),
            f"{plural(len(nameless), 'run')} that can go on but that no worker takes, since the agent has no name",
            [item(run.run_id, f"last active {ago(run.updated_at)}", resume(run.run_id)) for run in nameless[:_SHOWN]],
            with_app(journal, "resume", "--all", "--status", "paused", *whose),
        ),
        _Concern(
            "calls",
            len(calls),
            f"{plural(len(calls), 'unfinished call')} of run_tool: call it again from your program, or cancel",
            [item(run.run_id, f"{run.title}, {run.status} {ago(run.updated_at)}") for run in calls[:_SHOWN]],
            command(journal, "runs", "--kind", "tool", *whose),
        ),
    ]


def _whose(run: RunInfo) -> str:
    return f"{run.kind} {run.agent}, " if run.agent else ""


def _print_counts(counts: dict[str, int]) -> None:
    parts = [f"{number:,} {state(name)}" for name, number in counts.items() if number]
    fits = len(click.unstyle(", ".join(parts))) <= (width() or 1000)
    click.echo((", " if fits else "\n").join(parts) or "The journal has no runs.")


def _print_concern(concern: _Concern) -> None:
    say("")
    tell(concern.title, bold=True, fg="yellow")
    for item in concern.first:
        suggest(f"{item.run_id}: {item.summary}", item.command, indent=2)
    if (more := concern.count - len(concern.first)) > 0:
        suggest(f"And {more:,} more:", concern.command, indent=2)


def _print_healthy(journal: Journal, healthy: dict[str, int], parked: Sequence[_Item], troubled: bool) -> None:
    in_flight, waiting = healthy["effects_in_flight"], sum(healthy.values()) - healthy["effects_in_flight"]
    if not troubled or in_flight or waiting or parked:
        say("")
        tell("These need nobody" if troubled else "Nothing needs a person.", bold=True, fg="green")
    if in_flight:
        tell(f"{plural(in_flight, 'effect')} in flight in a live process", indent=2)
    if parked:
        tell(f"{plural(len(parked), 'run')} parked until a time or a result", indent=2)
        for item in parked[:_SHOWN]:
            tell(f"{item.run_id}: {item.summary}", indent=4)
    if waiting:
        kinds = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in list(healthy.items())[1:] if n)
        purpose = f"{plural(waiting, 'run')} for a worker to take ({kinds}). If none is running:"
        suggest(purpose, with_app(journal, "worker"), indent=2)
