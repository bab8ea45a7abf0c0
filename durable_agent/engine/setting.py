"""What any call needs to know about its run. It stays the same while one caller executes the run."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from durable_agent.engine.budget import Budget
from durable_agent.engine.calls.imported import ImportedCall
from durable_agent.engine.runtime.session import Session
from durable_agent.entries import CallEntry, Unseen
from durable_agent.errors import InvalidInputError
from durable_agent.journal.transitions.calls import Ruling
from durable_agent.journal.transitions.entries import Tenure
from durable_agent.tools.context import ToolContext
from durable_agent.tools.definition import Tool
from durable_agent.tools.identity import Place


@dataclass(frozen=True, slots=True)
class Setting:
    """The surroundings of a run's calls, made once when the run is claimed."""

    session: Session
    tenure: Tenure
    """This caller's claim on the run. The journal refuses a write under a claim that has been taken over."""
    tools: Mapping[str, Tool[..., Any]]
    thread_id: str | None
    tenant: str | None
    metadata: dict[str, Any]
    deps: Any
    had_deps: bool
    """True if an earlier caller gave the run deps."""
    budget: Budget
    place: Place
    """The tenant, thread and root run, which decide what other calls a call can be a duplicate of."""
    unseen: list[Unseen]
    """The earlier calls that the model is not shown as finished."""
    imported: Mapping[str, list[ImportedCall]]
    """The calls that appear in the thread's `history=`, by tool name."""
    restored: int
    """How many times the run has been restored from a backup."""
    has_model: bool
    """True if a model asks for the calls, whether it is the engine's or a guarded framework's."""

    def context(self, attempt: int, ruling: Ruling | None = None) -> ToolContext:
        """Return the context for a tool or a hook. If the ruling resends another call, it describes that call's run."""
        effect, whose = ruling and ruling.effect, (ruling and ruling.stranger) or self
        # A wait parks the run whose arguments are sent, so a result must be addressed there.
        run_id = effect.call.run_id if effect and effect.call else self.tenure.run_id
        key = effect.provider_key if effect else ""
        return ToolContext(run_id, whose.thread_id, self.tenant, whose.metadata, attempt, key, self.deps)

    def require_deps(self, user: str) -> None:
        """Raise if the run had deps and has none now. `user` names what needs them, for the message.

        If it were given None instead, a tool would end in doubt, and `recover` might find no trace of what was done.
        """
        if self.had_deps and self.deps is None:
            raise InvalidInputError(
                f"Run {self.tenure.run_id!r} had deps and now has none, so {user} was not called. Resume it with "
                "deps, or --deps on the command line. If nothing uses them any more, any object will do."
            )

    def is_read(self, call: CallEntry) -> bool:
        """Return True if the call has no side effect, by its record and by its tool."""
        tool = self.tools.get(call.tool)
        return not call.effect and not (tool and tool.acts)
