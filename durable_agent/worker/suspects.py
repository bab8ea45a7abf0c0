"""Isolates the run that kills its process from the other runs that crashed with it.

A *suspect* is a run whose process has died since the run last recorded a reply or an outcome. The more often that has
happened, the fewer such runs execute at once. The harmless runs then get a turn without the one that kills the process.
"""

from collections import Counter
from collections.abc import Iterable

from durable_agent.journal.transitions.schedule import MAX_CRASHES

_LAST_TRY = MAX_CRASHES - 1


class Suspects:
    """Decides which suspects may start, given the crash count of each run that the worker is executing."""

    def __init__(self, concurrency: int, crashes: Iterable[int]) -> None:
        self._concurrency = concurrency
        self._executing = Counter(count for count in crashes if count)
        self.has_refused = False

    def admit(self, crashes: int) -> bool:
        """Return whether a run with this many crashes may start, and count it as executing if so."""
        if not crashes:
            return True
        if crashes == _LAST_TRY or self._executing[_LAST_TRY]:
            # After one more crash the run is given up, so no other suspect may be there to cause it.
            has_room = not self._executing
        else:
            # Runs with one crash are not limited. One crash says nothing about a run, and such runs may wait a long
            # time for the effects that the crash left in flight.
            has_room = crashes == 1 or self._executing[crashes] < max(self._concurrency // 10 ** (crashes - 1), 1)
        if has_room:
            self._executing[crashes] += 1
        else:
            self.has_refused = True
        return has_room
