"""One run whose sub-agents all wait, and get their results one at a time."""

from benchmarks.load.measuring import Case, Trial
from durable_agent import Journal
from tests.support.crowds import notes_in, wake_sub_agents_one_by_one


async def waiting(trial: Trial) -> None:
    with Journal(trial.url) as journal, trial.timed():
        await wake_sub_agents_one_by_one(journal, trial.size)
    trial.remark = f"{notes_in(trial.url):,} notes"


# A reply may have 1,000 calls, so ten times 250 cannot be had. The two cases span 25 to 1,000 instead.
CASES = [
    Case("sub-agents-few", waiting, 25, "sub-agents", "the whole run"),
    Case("sub-agents-most", waiting, 100, "sub-agents", "the whole run"),
]
