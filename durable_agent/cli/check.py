"""The `check` command, which a pipeline runs before a deploy. The `preflight` package does the work."""

import shlex
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import click

from durable_agent import Journal
from durable_agent.cli.apps import deps_option, load_deps, load_everything
from durable_agent.cli.exits import NEEDS_A_PERSON
from durable_agent.cli.options import Tenant, journal_option, json_option, tenant_option
from durable_agent.cli.output import one_line, print_json, say, tell
from durable_agent.commands import APP_VARIABLE
from durable_agent.text import plural

if TYPE_CHECKING:
    from durable_agent.preflight.report import Report

_MOST_SHOWN = 50


@click.command()
@click.option(
    "--app",
    "apps",
    metavar="MODULE[:NAME]",
    envvar=APP_VARIABLE,
    show_envvar=True,
    required=True,
    multiple=True,
    help="An Agent, a workflow, a list of them, a Worker, or a module that has some. It may be repeated.",
)
@deps_option
@click.option(
    "--accept",
    metavar="FINDING",
    multiple=True,
    help="Leave out what is intended: run:ID, agent:NAME, tool:NAME or tool:NAME@YYYY-MM-DD. It may be repeated.",
)
@click.option("--exclusive", is_flag=True, help="No other app shares the journal, so a missing agent is a finding.")
@tenant_option
@json_option
@journal_option
def check(
    journal: Journal,
    apps: tuple[str, ...],
    deps: str | None,
    accept: tuple[str, ...],
    exclusive: bool,
    tenant: Tenant,
    as_json: bool,
) -> None:
    """Before a deploy, see whether code fits the journal.

    Lists the unfinished runs that this code could not continue, and the tools whose stored keys it drops or would no
    longer find, and exits with 3 if there are any. It writes nothing, runs no tool and asks no model.
    """
    from durable_agent.preflight import check as preflight

    runnables, shared = load_everything(apps), load_deps(deps)
    with redirect_stdout(sys.stderr):  # A workflow's function may print.
        report = preflight.check(journal, runnables, deps=shared, accept=accept, exclusive=exclusive, tenant=tenant)
    (print_json if as_json else _print)(report)
    if report.findings:
        click.get_current_context().exit(NEEDS_A_PERSON)


def _print(report: "Report") -> None:
    for finding in report.findings[:_MOST_SHOWN]:
        tell(f"{finding.kind} {finding.name}: {finding.detail}")
        say(f"  If that is intended: --accept {one_line(shlex.quote(finding.accept))}")
    if more := len(report.findings[_MOST_SHOWN:]):
        say(f"And {more:,} more, which --json lists.")
    for why in report.not_judged:
        tell(f"Not judged: {why}")
    if report.accepted:
        tell(f"Accepted: {', '.join(report.accepted)}")
    checked = f"{plural(report.runs_checked, 'unfinished run')} and {plural(report.keys_checked, 'stored key')}"
    say(f"{plural(len(report.findings), 'finding') if report.findings else 'No findings'} in {checked}.")
