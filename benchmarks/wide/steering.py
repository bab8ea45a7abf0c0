"""People who change the course of a run: by messages, by edited approvals, and by answers."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from benchmarks.wide.measuring import Case, Trial, expect
from benchmarks.wide.workload import charge, charging, job, opened
from durable_agent import Journal, ModelRequest, Question, RunPausedError, ask_user, run_durable_sync, tool
from durable_agent.testing import ScriptedModel, call

_APPROVED_CHARGE = tool(charge, needs_approval=True)


def message_at_each_step(trial: Trial) -> None:
    """Each message arrives while a tool runs."""
    with opened(trial) as journal:

        def interrupted(n: int) -> bool:
            return journal.send("run", f"Message {n}.", id=str(n))

        with trial.timed(trial.size):
            result = run_durable_sync(run_id="run", journal=journal, **job(trial.size, interrupted))
    expect(sum(message["role"] == "user" for message in result.messages), trial.size + 1)


def backlog(trial: Trial) -> None:
    """All messages are sent to a paused run, which then reads them."""
    keywords = job(1, _APPROVED_CHARGE)
    with opened(trial) as journal, charging([]):
        with suppress(RunPausedError):
            run_durable_sync(run_id="run", journal=journal, **keywords)
        with trial.timed(trial.size):
            for n in range(trial.size):
                journal.send("run", f"Message {n}.", id=str(n))
            result = run_durable_sync(run_id="run", journal=journal, **keywords)
    expect(sum(message["role"] == "user" for message in result.messages), trial.size + 1)


def _answer_until_done(journal: Journal, keywords: dict[str, Any], answer: Callable[[Question], object]) -> Any:
    while True:
        try:
            return run_durable_sync(run_id="run", journal=journal, **keywords)
        except RunPausedError as paused:
            for question in paused.pending:
                answer(question)


def edits(trial: Trial) -> None:
    """Every call of one reply is approved with other arguments."""
    model = ScriptedModel([[call("charge", n=n) for n in range(trial.size)], "done"])
    keywords = job(0, _APPROVED_CHARGE) | {"model": model}
    with opened(trial) as journal, charging(range(trial.size, 2 * trial.size)), trial.timed(trial.size):

        def edit(question: Question) -> None:
            journal.resolve(question.id, "approve", args={"n": question.args["n"] + trial.size})

        _answer_until_done(journal, keywords, edit)


def answers(trial: Trial) -> None:
    """Each answer is followed by a resume, which reads the whole run, so its own job grows with the run."""

    def script(request: ModelRequest) -> Any:
        return call("ask_user", question=f"Question {request.step}?") if request.step < trial.size else "done"

    keywords = job(0) | {"model": ScriptedModel(script), "tools": [ask_user]}
    with opened(trial) as journal, trial.timed(trial.size):
        result = _answer_until_done(journal, keywords, lambda asked: journal.resolve(asked.id, "answer", result="Yes."))
    expect([outcome.result for outcome in result.calls], ["Yes."] * trial.size)


CASES = [
    Case("steer-messages", message_at_each_step, (100, 1000), "messages", "step", memory=True),
    Case("steer-backlog", backlog, (100, 1000), "messages", "message", memory=True),
    Case("steer-edits", edits, (50, 500), "calls", "call", memory=True),
    Case("steer-answers", answers, (20, 200), "questions", "answer", memory=True),
]
