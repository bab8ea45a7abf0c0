"""What becomes of a value of an encrypted journal that cannot be decrypted.

Whoever reads its row gets an error, so nothing is decided on it. Lists, and the ways of ending a run, must not depend
on any one value. They ask to overlook damage, with `codec.lenient` or `overlooks_damage`, and get a stand-in.
"""

from collections.abc import Iterable

from durable_agent.errors import JournalError

MARK = "[damaged]"
_JSON_COLUMNS = ("metadata", "args", "proposed", "data", "covers")


class DamagedValueError(JournalError):
    """One value of an encrypted journal cannot be decrypted. Other rows can still be used."""


class StandIn(str):
    """It can be parsed and shown like the value that it replaces, and says nothing."""

    __slots__ = ("problem",)
    problem: str

    @classmethod
    def of(cls, column: str, problem: str) -> "StandIn":
        stand_in = cls("{}" if column.rpartition(".")[2] in _JSON_COLUMNS else MARK)
        stand_in.problem = problem
        return stand_in


def damage_in(*rows: Iterable[object]) -> str | None:
    """What is wrong with the first damaged value of these rows."""
    return next((value.problem for row in rows for value in row if type(value) is StandIn), None)


def refuse_damaged(*rows: Iterable[object]) -> None:
    if problem := damage_in(*rows):
        raise DamagedValueError(problem)
