"""`Agent`, and `run_durable`, which makes an agent and runs it in one call."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Unpack

from typing_extensions import TypeForm

from durable_agent.checks import MAX_TEXT_CHARS, check_id, check_size, require
from durable_agent.engine import delegation
from durable_agent.engine.driver import Driver
from durable_agent.engine.limits import Limits
from durable_agent.engine.loop import Loop
from durable_agent.engine.model.asking import Instructions
from durable_agent.engine.model.output import output_type_of
from durable_agent.engine.runtime.threads import block_on
from durable_agent.events import Event
from durable_agent.journal.transitions.runs import RunSpec
from durable_agent.keywords import RunKeywords, spec_of, tools_by_name
from durable_agent.models.fallback import AnyModel, model_of
from durable_agent.records import Output, RunResult
from durable_agent.runnable import Runnable
from durable_agent.tools.definition import Tool, takes

_TEXT: Any = str
_DEFAULT_LIMITS = Limits()


@dataclass(frozen=True, kw_only=True)
class Agent(Runnable[Output]):
    """A model with its tools and instructions. It keeps no state, so one agent can serve many runs at once.

    A run is bound only to the agent's name: everything else may change between resumes. Raises `InvalidInputError` if a
    setting is wrong.
    """

    name: str | None = None
    """The name that is journaled with each run. A worker finds the agent by it, and a sub-agent needs one."""
    model: AnyModel
    """The model to ask: a name such as "gpt-5", a `Model` such as `OpenAIChat`, or a model of Pydantic AI."""
    tools: Sequence[Callable[..., Any]] = ()
    """The functions that the model may call. Wrap one with `tool` to give it options."""
    instructions: Instructions = None
    """The system prompt: text, or a function of the run's `ToolContext` that is called once for each resume."""
    output_type: TypeForm[Output] = _TEXT
    """The type of the answer, which is text by default. For any other, the model is asked for JSON that fits."""
    limits: Limits = _DEFAULT_LIMITS
    """How far each run may go. The default is 50 model replies."""
    _driver: Driver = field(init=False, repr=False, compare=False)
    _keywords = RunKeywords
    _settings = ("model", "tools", "instructions", "output_type", "limits")

    def __post_init__(self) -> None:
        if self.name is not None:
            check_id("name", self.name)
        model = model_of(self.model, "model")
        require(isinstance(self.tools, list | tuple), "tools", "a list of functions or tools", self.tools)
        if isinstance(self.instructions, str | None):
            check_size("instructions", self.instructions, MAX_TEXT_CHARS)
        else:
            require(takes(self.instructions, 1), "instructions", "a string or fn(ctx)", self.instructions)
        require(isinstance(self.limits, Limits), "limits", "a Limits, such as Limits(max_steps=100)", self.limits)
        output = output_type_of(str if self.output_type is None else self.output_type)
        driver = Loop(model, tools_by_name(self.tools), self.instructions, output, self.limits)
        object.__setattr__(self, "tools", tuple(self.tools))
        object.__setattr__(self, "_driver", driver)

    async def run(self, **keywords: Unpack[RunKeywords]) -> RunResult[Output]:
        """Start the run named `run_id`, resume it, or return its recorded result if it has completed.

        `run_id` and `journal` are required, and a new run needs a `prompt`. `RunKeywords` describes every keyword.

        Anything but a completed run raises: `RunPausedError` if the run waits for a person or for an event,
        `ModelError` if the model fails, and `LimitExceededError` at a limit. After any of these, call again with the
        same `run_id` to continue.
        """
        return await self._run(keywords)

    def run_sync(self, **keywords: Unpack[RunKeywords]) -> RunResult[Output]:
        """Do what `run` does, from blocking code."""
        return block_on(self._run(keywords))

    def stream(self, **keywords: Unpack[RunKeywords]) -> AsyncGenerator[Event, None]:
        """Do what `run` does, and yield the run's events, including the model's text as it comes.

        Whatever `run` would raise is raised after the last event. Closing the stream early is like cancelling `run`: an
        effect in flight finishes, and the run can be resumed.
        """
        return self._stream(keywords)

    def as_tool(self, description: str | None = None) -> Tool[[str], Any]:
        """Return this agent as a tool for another agent. The tool has this agent's name and one parameter, `prompt`.

        Each call is a child run. `description` tells the other agent's model what the tool is for. Raises
        `InvalidInputError` if this agent has no name.
        """
        require(self.name, "The name of a sub-agent", "given, as in Agent(name=...)", self.name)
        made = delegation.tool_of(str(self.name), description, self._driver)
        made.recipe = self.as_tool, (description,)
        return made

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_driver"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    def _spec(self, keywords: RunKeywords) -> RunSpec:
        return spec_of(keywords, self.name, self._driver)


async def run_durable(
    *,
    model: AnyModel,
    tools: Sequence[Callable[..., Any]] = (),
    instructions: Instructions = None,
    output_type: TypeForm[Output] = _TEXT,
    limits: Limits = _DEFAULT_LIMITS,
    **keywords: Unpack[RunKeywords],
) -> RunResult[Output]:
    """Make an unnamed `Agent` and run it: start the run named `run_id`, resume it, or return its recorded result.

    See `Agent` for the settings, and `Agent.run` for the other keywords and for what is raised.
    """
    agent = Agent(model=model, tools=tools, instructions=instructions, output_type=output_type, limits=limits)
    return await agent.run(**keywords)


def run_durable_sync(
    *,
    model: AnyModel,
    tools: Sequence[Callable[..., Any]] = (),
    instructions: Instructions = None,
    output_type: TypeForm[Output] = _TEXT,
    limits: Limits = _DEFAULT_LIMITS,
    **keywords: Unpack[RunKeywords],
) -> RunResult[Output]:
    """Do what `run_durable` does, from blocking code."""
    agent = Agent(model=model, tools=tools, instructions=instructions, output_type=output_type, limits=limits)
    return agent.run_sync(**keywords)
