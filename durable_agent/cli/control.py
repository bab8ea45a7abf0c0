"""The commands that start, continue, end and fork runs: `run`, `resume`, `cancel` and `fork`."""

import secrets
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any

import click

from durable_agent import (
    DurableAgentError,
    InvalidInputError,
    Journal,
    RunBusyError,
    RunCancelledError,
    RunConflictError,
    RunInfo,
    RunNotFoundError,
    RunPausedError,
    RunWaitingError,
    clock,
    commands,
    events,
)
from durable_agent.cli.advice import command, suggest, suggest_next, with_app
from durable_agent.cli.apps import agent_for, agent_named, app_option, deps_option, load_agents, load_deps, names_of
from durable_agent.cli.exits import describe, exit_code
from durable_agent.cli.options import (
    Tenant,
    as_text,
    journal_option,
    json_option,
    location_option,
    open_or_create,
    parse_args,
    parse_json,
    read_stdin,
    run_argument,
    tenant_option,
    tenant_words,
    unknown_tenant,
)
from durable_agent.cli.output import one_line, print_json, say, state, tell
from durable_agent.cli.questions import print_question
from durable_agent.cli.stopping import run_stoppably
from durable_agent.console import ConsolePrinter
from durable_agent.credentials import redact_traceback
from durable_agent.records import RESUMABLE, Status

if TYPE_CHECKING:
    from durable_agent.runnable import Runnable

_quiet_option = click.option("--quiet", "-q", is_flag=True, help="Leave out the trace or the progress bar.")
_ENDINGS = {
    RunWaitingError: "waiting",
    RunPausedError: "paused",
    RunBusyError: "busy",
    RunCancelledError: "cancelled",
    RunConflictError: "skipped",
}


@click.command()
@click.argument("prompt", required=False, callback=as_text)
@click.option("--args", metavar="JSON", callback=as_text, help="For a workflow: an object with its arguments.")
@app_option
@click.option("--agent", "name", metavar="NAME", help="Which one, if --app is a list.")
@click.option("--run-id", "--id", metavar="RUN", help="Names the work, so that the same command never does it twice.")
@click.option("--thread", metavar="ID", help="The conversation that it continues.")
@click.option("--tenant", metavar="NAME", help="Whose run it is.")
@click.option("--metadata", metavar="JSON", callback=as_text, help="An object to store with the run.")
@deps_option
@_quiet_option
@json_option
@location_option
def run(
    location: str,
    prompt: str | None,
    args: str | None,
    app: str,
    name: str | None,
    run_id: str | None,
    thread: str | None,
    tenant: str | None,
    metadata: str | None,
    deps: str | None,
    quiet: bool,
    as_json: bool,
) -> None:
    """Start a run, with a live trace.

    An agent takes a PROMPT, and a workflow --args. A PROMPT of - is read from stdin, as UTF-8.
    The trace goes to stderr, and the answer to stdout.
    """
    agents = load_agents(app)
    if name is None and len(agents) > 1:
        raise InvalidInputError(f"{app} has several agents. Choose one with --agent: {names_of(agents)}.")
    agent = agents[0] if name is None else agent_named(agents, name)
    keywords = {
        **_input(agent, prompt, args),
        "thread_id": thread,
        "tenant": tenant,
        "metadata": None if metadata is None else parse_json("--metadata", metadata),
        "deps": load_deps(deps),
    }
    with open_or_create(location) as journal:
        if run_id is None:
            run_id = f"run-{clock.now():%Y%m%d}-{secrets.token_hex(6)}"
            say(f"Run {run_id}", err=True)
        with suppress(RunNotFoundError):  # A known id makes this a resume.
            agent = agent_for([agent], journal.run(run_id, tenant=tenant))
        _execute(agent, journal, run_id, quiet, as_json, keywords)


@click.command()
@run_argument(required=False)
@click.option("--all", "every", is_flag=True, help="Every crashed run, oldest first.")
@click.option(
    "--status", type=click.Choice(["crashed", "failed", "paused", "queued"]), help="With --all: these runs instead."
)
@app_option
@deps_option
@_quiet_option
@tenant_option
@json_option
@journal_option
def resume(
    journal: Journal,
    run_id: str | None,
    every: bool,
    status: Status | None,
    app: str,
    deps: str | None,
    quiet: bool,
    tenant: Tenant,
    as_json: bool,
) -> None:
    """Continue a run, or every crashed one.

    A run's trace goes to stderr, and its answer to stdout: text, or JSON if it is typed.
    """
    if every == (run_id is not None) or (status and not every):
        raise InvalidInputError("Name one run, or give --all (with --status, if you like).")
    if run_id is None:
        stopped = journal.runs(status=status or "crashed", limit=None, tenant=tenant)[::-1]
        found = [info for info in stopped if info.kind in RESUMABLE]
        ended = list(_resume_each(journal, found, load_agents(app), load_deps(deps), quiet, as_json))
        counts = Counter(word for _, word, _ in ended)
        if as_json:
            listed = [{"run_id": run_id, "outcome": word, "error": e and describe(e)} for run_id, word, e in ended]
            print_json({"counts": counts, "runs": listed})
        else:
            calls = any(info.kind == "tool" for info in stopped)
            unless = ", except calls of run_tool, which only your program can make again" * calls
            summary = ", ".join(f"{n:,} {word}" for word, n in counts.items())
            say(summary or unknown_tenant(journal, tenant) or f"No run is {status or 'crashed'}{unless}.")
            if calls or counts.keys() - {"completed"}:
                suggest("See what is left:", command(journal, "status", *tenant_words(tenant)))
        click.get_current_context().exit(min((exit_code(error) for *_, error in ended if error), default=0))
    info = journal.run(run_id, tenant=tenant)
    if info.kind == "tool":
        raise RunConflictError(f"Run {run_id!r} is one call of run_tool. {commands.CALL_AGAIN}")
    if info.kind == "sub-agent":
        line = with_app(journal, "resume", run_id=journal.root(run_id).run_id)
        raise RunConflictError(f"Run {run_id!r} is a sub-agent's. Resume its root, which runs it:\n  {line}")
    agent = agent_for(load_agents(app), info)
    keywords = {"thread_id": info.thread_id, "tenant": info.tenant, "deps": load_deps(deps)}
    _execute(agent, journal, run_id, quiet, as_json, keywords)


@click.command()
@run_argument()
@click.option("--undo", is_flag=True, help="Also have its side effects undone, even if it has ended.")
@tenant_option
@json_option
@journal_option
def cancel(journal: Journal, run_id: str, undo: bool, tenant: Tenant, as_json: bool) -> None:
    """End a run for good. A side effect in flight still finishes."""
    journal.cancel(run_id, undo=undo, tenant=tenant)
    # Unlike `journal.run`, these two also work for a damaged run.
    root, questions = journal.root(run_id), journal.pending(run_id)
    info = root if root.run_id == run_id else journal.run(run_id)
    if as_json:
        print_json({"run": info, "pending": questions})
        return
    if info.is_undoing:
        say(f"Run {run_id!r} is cancelled. A worker, or the next call of the run, undoes its effects.")
        suggest_next(journal, run_id)
        return
    say(f"Run {run_id!r} is {info.status}.")
    if questions:
        suggest("It leaves a question open:", command(journal, "pending", run_id=run_id))
    elif info.parent_run_id:
        suggest_next(journal, info.parent_run_id)


@click.command()
@run_argument()
@click.argument("seq", type=int)
@click.argument("new_run_id", metavar="NEW_RUN")
@tenant_option
@json_option
@journal_option
def fork(journal: Journal, run_id: str, seq: int, new_run_id: str, tenant: Tenant, as_json: bool) -> None:
    """Queue a new run that goes on from an entry of this one.

    SEQ is the number that `show` gives a prompt, the last call of a reply, or a workflow's step.
    The fork uses real tools, and neither run repeats a side effect of the other unasked.
    """
    info = journal.fork(run_id, seq, new_run_id, tenant=tenant)
    if as_json:
        print_json({"run": info})
        return
    tell(f"Run {new_run_id!r} shares the history of {run_id!r} up to entry {seq}. Its status is {info.status}.")
    suggest_next(journal, new_run_id)


def _input(agent: "Runnable[Any]", prompt: str | None, args: str | None) -> dict[str, Any]:
    """Return the keyword argument that gives a new run its input: `prompt` for an agent, or `args` for a workflow."""
    from durable_agent.runnable import keywords_of

    if "args" in keywords_of(agent):
        if prompt is not None:
            raise InvalidInputError(f"{agent.name} is a workflow, which takes no PROMPT. Give it --args JSON instead.")
        return {"args": {} if args is None else parse_args(args)}
    if prompt is None or args is not None:
        raise InvalidInputError("An agent needs a PROMPT, and takes no --args. Those are for a workflow.")
    return {"prompt": read_stdin("prompt") if prompt == "-" else prompt}


def _execute(agent: "Runnable[Any]", journal: Journal, run_id: str, quiet: bool, as_json: bool, keywords: Any) -> None:
    """Execute one run with a live trace, and print its output or the reason why it paused."""
    from pydantic_core import to_jsonable_python

    printer = ConsolePrinter(sys.stderr)

    def trace(event: events.Event) -> None:
        # The command itself reports how the run ends.
        if not isinstance(event, events.RunCompleted | events.RunPaused | events.RunFailed | events.RunCancelled):
            printer(event)

    try:
        with redirect_stdout(sys.stderr):  # What a tool prints is no part of the answer.
            result = run_stoppably(agent, run_id=run_id, journal=journal, on_event=None if quiet else trace, **keywords)
    except RunPausedError as paused:
        if as_json or not (paused.pending or journal.waits(run_id)):
            raise
        with redirect_stdout(sys.stderr):
            if paused.pending:
                tell(f"{type(paused).__name__}: {str(paused).splitlines()[0]}")
            else:
                tell(f"Run {run_id!r} is parked, and has no question for a person.")
                suggest_next(journal, run_id)
            for question in paused.pending:
                print_question(journal, question)
        click.get_current_context().exit(exit_code(paused))
    except KeyboardInterrupt:
        suggest("To continue the run:", with_app(journal, "resume", run_id=run_id), err=True)
        raise
    output = to_jsonable_python(result.output, inf_nan_mode="strings", fallback=str)
    if as_json:
        # Unlike `result.calls`, events leave out a secret argument that a result echoes.
        ended = {each.call: each.outcome for each in journal.events(run_id) if isinstance(each, events.CallFinished)}
        calls = [ended.get(call.seq, call) for call in result.calls]
        print_json({"run_id": run_id, "output": output, "usage": result.usage, "calls": calls})
    elif agent.output_type in (str, None):
        say(result.output)
    else:
        print_json(output)


def _resume_each(
    journal: Journal, found: list[RunInfo], agents: "list[Runnable[Any]]", deps: object, quiet: bool, as_json: bool
) -> Iterator[tuple[str, str, Exception | None]]:
    """Resume the runs one by one, and yield each one's id, a word for how it ended, and its error if any.

    A run goes only to the agent of its own name, since in bulk nobody has checked that another agent fits.
    """
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    hidden = quiet or not sys.stderr.isatty()
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False, disable=hidden)
    task = bar.add_task("Resuming", total=len(found))
    for info in found:
        word, error = "completed", None
        try:
            with nullcontext() if hidden else bar, redirect_stdout(sys.stderr):
                run_stoppably(
                    agent_named(agents, info.agent),
                    run_id=info.run_id,
                    journal=journal,
                    thread_id=info.thread_id,
                    tenant=info.tenant,
                    deps=deps,
                    busy_timeout=0,
                )
        except Exception as raised:
            word, error = next((name for kind, name in _ENDINGS.items() if isinstance(raised, kind)), "failed"), raised
        bar.advance(task)
        if not as_json:
            why = f": {error if isinstance(error, DurableAgentError) else redact_traceback(repr(error))}"
            click.echo(state(word.ljust(11)) + one_line(info.run_id + why * (word in ("failed", "skipped"))))
        yield info.run_id, word, error
