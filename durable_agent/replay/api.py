"""The entry points of a replay: load the recording, execute the code against it, and build the result."""

import asyncio
import json
from typing import Any

from durable_agent import credentials, transcript
from durable_agent.checks import require
from durable_agent.engine import observing
from durable_agent.engine.driver import Driver
from durable_agent.engine.model.answers import InvalidAnswer
from durable_agent.errors import InvalidInputError, RunConflictError
from durable_agent.journal.api import hold
from durable_agent.journal.arguments import check_run
from durable_agent.journal.queries import recordings
from durable_agent.journal.queries.recordings import RecordedRun, Recording
from durable_agent.keywords import ReplayKeywords
from durable_agent.replay import differences, files
from durable_agent.replay.matching import Record
from durable_agent.replay.results import Replay
from durable_agent.replay.trial import DepsMissing, Findings, RecordEnds, Trial
from durable_agent.tools.given import as_json


async def replay(driver: Driver, keywords: ReplayKeywords) -> Replay:
    """Replay the run that `keywords` name, from a journal or an export file. This implements `Agent.replay`."""
    if unknown := keywords.keys() - ReplayKeywords.__annotations__.keys():
        known = ", ".join(ReplayKeywords.__annotations__)
        raise InvalidInputError(f"A replay has no keyword {min(unknown)!r}. Its keywords are: {known}.")
    with files.suggested([keywords.get("run_id", "")], "pass it as file, with no run_id or journal"):
        recording = await asyncio.to_thread(_load, keywords)
    return await replay_of(recording, driver, keywords.get("deps"))


def _load(keywords: ReplayKeywords) -> Recording:
    if "file" in keywords:
        others = sorted(keywords.keys() - {"file", "deps"})
        require(not others, "file", "given without run_id, journal and tenant, since it holds its run", others)
        return files.read(keywords["file"])
    require("journal" in keywords, "journal", "given with a run_id, or else a file from export", None)
    run_id, tenant = keywords.get("run_id", ""), keywords.get("tenant", ...)
    check_run(run_id, tenant)
    store, reader = hold(keywords["journal"]), object()
    try:
        return store.read(recordings.recording, run_id, tenant)
    finally:
        # A caller that has no `Journal` to close expects no connection to be left open.
        if store.leave(reader):
            store.rest()
        store.left(reader)
        store.release()


async def replay_of(recording: Recording, driver: Driver, deps: Any) -> Replay:
    """Replay a recording that is already loaded."""
    run, record = recording.runs[0], Record(recording)
    _check(recording, driver)
    if deps is not None:
        credentials.remember_deps(deps)
    findings, prompt = Findings(recording, record, deps), run.entries[0]
    assert prompt.kind == "prompt"
    trial = Trial(findings, driver, record.tracks[run.run_id], prompt, (), None)
    output = error = None
    token = observing.in_replay.set(True)
    try:
        output = await trial.play()
    except RecordEnds:
        pass
    except DepsMissing as missing:
        raise InvalidInputError(str(missing)) from None
    except Exception as raised:
        if not findings.repeats_failure(raised, run):
            error = credentials.redact_traceback(f"{type(raised).__name__}: {raised}")
    finally:
        observing.in_replay.reset(token)
    if output is not None and (secrets := transcript.workflow_arguments(prompt)[1]):
        output = _typed(driver, credentials.remove(as_json(output, "The output"), secrets))
    found = differences.between(record, findings.new, findings.now_reads, has_finished=not error)
    return Replay(
        run.run_id,
        "changed" if found or error else "same",
        found,
        findings.unrecorded_reads,
        findings.is_reordered,
        error,
        output,
        _recorded_output(run, driver),
        run.status,
        trial.budget.usage(),
        transcript.total_usage(entry for each in recording.runs for entry in each.entries),
    )


def _check(recording: Recording, driver: Driver) -> None:
    run = recording.runs[0]
    if recording.is_workflow != (driver.model is None):
        kind = "a workflow" if recording.is_workflow else "an agent"
        raise RunConflictError(f"Run {run.run_id!r} was made by {kind}, so only {kind} can replay it.")
    if len(run.entries) == 1 and run.status in ("running", "cancelled"):
        raise RunConflictError(f"Run {run.run_id!r} cannot be replayed: it has recorded nothing but its prompt.")


def _recorded_output(run: RecordedRun, driver: Driver) -> Any:
    if run.status != "completed":
        return None
    last = next(entry for entry in reversed(run.entries) if entry.kind in ("model", "output"))
    text = last.content if last.kind == "model" else transcript.shown_output(json.loads(last.data or ""))
    return _typed(driver, text or "")


def _typed(driver: Driver, text: str) -> Any:
    """Parse an output as the current output type, or return its text if it does not fit that type."""
    try:
        return driver.read_output(text)
    except InvalidAnswer:
        return text
