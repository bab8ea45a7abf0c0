"""The order in which due runs are taken: tenants take turns, and each tenant's runs go longest due first.

The tenants that have something to run stand in a line. The one at the front takes its share, and goes to the back if it
has more. The line is only a hint about where to look: the journal says what is due, and a survey of it brings back
any tenant that is missing. A *survey* is one query for all the tenants that have due runs.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence

from durable_agent.journal.queries import schedule
from durable_agent.journal.queries.schedule import Due
from durable_agent.journal.storage.db import Db

_MOST_TURNS = 200
"""The most turns in one call of `take`.

Other workers may have served every tenant in the line, and finding that out must not hold up other reads.
"""


class Turns:
    """The line of tenants that may have due runs."""

    def __init__(self, agents: Sequence[str]) -> None:
        self._agents = agents
        self._line: OrderedDict[str | None, None] = OrderedDict()
        self._turns_until_survey = 0
        self._survey_is_wanted = False

    @property
    def has_more(self) -> bool:
        """True if another `take` may find runs, even if nothing happens meanwhile."""
        return bool(self._line) or self._survey_is_wanted

    def join(self, tenants: Iterable[str | None]) -> None:
        """Add tenants that may have due runs to the line. One that is in the line already keeps its position."""
        self._line.update(dict.fromkeys(tenants))

    def want_survey(self) -> None:
        """Ask for a survey, because any tenant may have due runs by now."""
        self._survey_is_wanted = True

    def take(
        self,
        db: Db,
        room: int,
        admit: Callable[[Due], bool],
        may_start: Callable[[str | None], bool] = lambda tenant: True,
    ) -> list[Due]:
        """Return up to `room` due runs, shared among the tenants.

        A run is taken only if `admit` accepts it, and a tenant leaves the line if `may_start` refuses it.
        """
        db.follow_indexes()
        # A survey costs a step for each tenant, so the next one waits until each of those has had a turn.
        if self._survey_is_wanted and self._turns_until_survey <= 0:
            self.join(schedule.tenants_with_due_runs(db, self._agents))
            self._turns_until_survey, self._survey_is_wanted = len(self._line), False
        taken: dict[str, Due] = {}
        for _ in range(_MOST_TURNS):
            if not self._line or len(taken) == room:
                break
            share = math.ceil((room - len(taken)) / len(self._line))
            tenant = next(iter(self._line))
            if may_start(tenant) and self._take_share(db, tenant, share, admit, taken):
                self._line.move_to_end(tenant)
            else:
                del self._line[tenant]
            self._turns_until_survey -= 1
        return list(taken.values())

    def _take_share(
        self, db: Db, tenant: str | None, share: int, admit: Callable[[Due], bool], taken: dict[str, Due]
    ) -> bool:
        """Add up to `share` of the tenant's runs to `taken`, and return whether it has more."""
        enough, limit = len(taken) + share, 2 * share
        while True:
            found = schedule.due(db, self._agents, tenant, limit)
            for run in found:
                if len(taken) == enough:
                    return True
                if run.run_id not in taken and admit(run):
                    taken[run.run_id] = run
            if len(found) < limit:
                return False
            limit *= 4  # Runs that cannot be taken now must not hide those behind them.
