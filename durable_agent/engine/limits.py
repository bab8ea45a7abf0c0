"""How far a run may go."""

from dataclasses import dataclass, fields

from durable_agent.errors import LimitExceededError
from durable_agent.tools.options import is_count, require
from durable_agent.tools.results import excerpt


@dataclass(frozen=True, slots=True)
class Limits:
    """Counted from the journal, so across resumes. None lifts a limit. A step is one model reply."""

    max_steps: int | None = 50
    max_tool_calls: int | None = None
    max_tokens: int | None = None
    max_result_chars: int | None = 20_000
    """The model gets an excerpt of a longer result. The journal keeps it, up to its own far higher limit."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value, least = getattr(self, field.name), 0 if field.name == "max_tool_calls" else 1
            require(value is None or is_count(value, least), f"Limits.{field.name}", f"{least} or more, or None", value)

    def check(self, run_id: str, name: str, needed: float) -> None:
        limit = getattr(self, name)
        if limit is not None and needed > limit:
            raise LimitExceededError(
                f"Run {run_id!r} reached {name}={limit}. Call again with a higher limit to continue."
            )

    def abridge(self, observation: str) -> str:
        limit = self.max_result_chars
        return observation if limit is None or len(observation) <= limit else excerpt(observation, limit)
