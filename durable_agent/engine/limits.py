"""The limits that a user can set on a run. `budget.py` enforces them."""

from dataclasses import dataclass, fields
from decimal import Decimal

from durable_agent.checks import is_count, is_number, require
from durable_agent.tools.results import excerpt


@dataclass(frozen=True, slots=True)
class Limits:
    """How far a run may go, as in `Agent(..., limits=Limits(max_steps=100))`. None lifts a limit.

    Steps, calls, tokens and cost are counted from the journal, so they add up across resumes, and they include the
    run's sub-agents. A run that reaches one of these four raises `LimitExceededError`, and can be resumed with a higher
    limit.
    """

    max_steps: int | None = 50
    """The most model replies."""
    max_tool_calls: int | None = None
    """The most tool calls. The retries of a call do not count."""
    max_tokens: int | None = None
    """The most input and output tokens together. If a provider reports none, they are estimated from characters."""
    max_cost: Decimal | float | None = None
    """The most US dollars. A run whose cost is not known stops too, since the limit could not be kept."""
    max_context_tokens: int | None = None
    """The history is compacted when it nears this size. With None, only when the provider says that it is too long."""
    max_result_chars: int | None = 20_000
    """The model gets an excerpt of a longer tool result. The journal keeps the whole, up to a far higher limit."""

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
        """Return a tool's result as the model gets it: whole, or an excerpt if it is over `max_result_chars`."""
        limit = self.max_result_chars
        return observation if limit is None or len(observation) <= limit else excerpt(observation, limit)
