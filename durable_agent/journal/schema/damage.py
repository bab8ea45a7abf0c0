"""Handling a value of an encrypted journal that cannot be decrypted.

Normally whoever reads its row gets an error, so nothing is decided on it. But listing runs and ending a run must work
whatever is damaged. Such code uses `codec.lenient` or `overlooks_damage`, and gets a *stand-in* for the value.
"""

from collections.abc import Iterable

from durable_agent.errors import JournalError

MARK = "[damaged]"
_JSON_COLUMNS = ("metadata", "args", "proposed", "data", "covers")


class DamagedValueError(JournalError):
    """One value of an encrypted journal cannot be decrypted. Other rows can still be used."""


class StandIn(str):
    """An empty replacement for a damaged value, which can be parsed and shown like it. `problem` says what is wrong."""

    __slots__ = ("problem",)
    problem: str

    @classmethod
    def of(cls, column: str, problem: str) -> "StandIn":
        stand_in = cls("{}" if column.rpartition(".")[2] in _JSON_COLUMNS else MARK)
        stand_in.problem = problem
        return stand_in


def damage_in(*rows: Iterable[object]) -> str | None:
    """Return what is wrong with the first damaged value in these rows, or None if they have none."""
    return next((value.problem for row in rows for value in row if type(value) is StandIn), None)


def refuse_damaged(*rows: Iterable[object]) -> None:
    if problem := damage_in(*rows):
        raise DamagedValueError(problem)
