"""One run whose sub-agents all wait, and get their results or approvals one for each resume, or all at once."""

from functools import partial
from typing import Any

from benchmarks.load.measuring import Case, Trial
from durable_agent import Journal
from tests.support.crowds import notes_in, wake_sub_agents


async def waiting(trial: Trial, **how: Any) -> None:
    with Journal(trial.url) as journal, trial.timed():
        await wake_sub_agents(journal, trial.size, **how)
    trial.remark = f"{notes_in(trial.url):,} notes"


async def in_thread(trial: Trial) -> None:
    await waiting(trial, at_once=trial.size, thread_id="chat")


# A reply may have 1,000 calls, so ten times 250 cannot be had. The first two cases span 25 to 1,000 instead.
CASES = [
    Case("sub-agents-few", waiting, 25, "sub-agents", "the whole run"),
    Case("sub-agents-most", waiting, 100, "sub-agents", "the whole run"),
    Case("sub-agents-asking", partial(waiting, asks=True), 25, "sub-agents", "the whole run"),
    Case("sub-agents-map", partial(waiting, maps=True), 25, "sub-agents", "the whole run"),
    Case("sub-agents-thread", in_thread, 100, "sub-agents", "the whole run, with one resume"),
]
