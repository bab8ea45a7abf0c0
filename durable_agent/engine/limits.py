"""How far a run may go."""

from dataclasses import dataclass, fields
from decimal import Decimal

from durable_agent.checks import is_count, is_number, require
from durable_agent.tools.results import excerpt


@dataclass(frozen=True, slots=True)
class Limits:
    """Counted from the journal, so across resumes. None lifts a limit. A step is one model reply."""

    max_steps: int | None = 50
    max_tool_calls: int | None = None
    max_tokens: int | None = None
    """Input and output. What a provider does not count is estimated from characters."""
    max_cost: Decimal | float | None = None
    """In US dollars. A run whose cost is not known stops too, since the limit cannot be kept."""
    max_context_tokens: int | None = None
    """The history is compacted when it nears this. Without it, only when the provider says that it is too long."""
    max_result_chars: int | None = 20_000
    """The model gets an excerpt of a longer result. The journal keeps it, up to its own far higher limit."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), 0 if field.name == "max_tool_calls" else 1
            if field.name == "max_cost":
                amount = float(value) if isinstance(value, Decimal) else value
                require(value is None or (is_number(amount) and amount), "Limits.max_cost", "above 0, or None", value)
            else:
                require(
                    value is None or is_count(value, least), f"Limits.{field.name}", f"{least} or more, or None", value
                )

    def abridge(self, observation: str) -> str:
        limit = self.max_result_chars
        return observation if limit is None or len(observation) <= limit else excerpt(observation, limit)
