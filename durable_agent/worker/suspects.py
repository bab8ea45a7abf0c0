"""Finding out which of the runs that crashed together is the one that kills its process.

A suspect is a run whose process has died since it last recorded a reply or an outcome. The more often that has
happened, the fewer such runs execute at once, so that the innocent ones get through without the guilty one.
"""

from collections import Counter
from collections.abc import Iterable

from durable_agent.journal.transitions.schedule import MAX_CRASHES

_LAST_TRY = MAX_CRASHES - 1


class Suspects:
    """Made from the crash count of each run that a worker is executing."""

    def __init__(self, concurrency: int, crashes: Iterable[int]) -> None:
        self._concurrency = concurrency
        self._executing = Counter(count for count in crashes if count)
        self.has_refused = False

    def admit(self, crashes: int) -> bool:
        """Tell whether a run with this many crashes may start, and count it if so."""
        if not crashes:
            return True
        if crashes == _LAST_TRY or self._executing[_LAST_TRY]:
            # One more crash gives the run up, so that crash must not be another suspect's.
            has_room = not self._executing
        else:
            # One crash says nothing about a run, and such runs may wait long for the effects that it left in flight.
            has_room = crashes == 1 or self._executing[crashes] < max(self._concurrency // 10 ** (crashes - 1), 1)
        if has_room:
            self._executing[crashes] += 1
        else:
            self.has_refused = True
        return has_room
