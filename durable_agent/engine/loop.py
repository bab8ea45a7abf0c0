"""An agent's loop (ReAct): ask the model, run the calls that it asks for, and repeat until it answers."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from durable_agent import transcript
from durable_agent.engine import observing, steering
from durable_agent.engine.calls.batches import Batches
from durable_agent.engine.driver import Driver
from durable_agent.engine.limits import Limits
from durable_agent.engine.model.answers import InvalidAnswer, check_is_answer
from durable_agent.engine.model.asking import Asker, Instructions
from durable_agent.engine.model.output import OutputType
from durable_agent.engine.setting import Setting
from durable_agent.entries import PromptEntry
from durable_agent.errors import ModelError
from durable_agent.journal.transitions import runs
from durable_agent.journal.transitions.calls import Turn
from durable_agent.journal.transitions.runs import Claim
from durable_agent.models.protocol import Model
from durable_agent.records import RunResult
from durable_agent.text import storable
from durable_agent.tools.definition import Tool

_ANSWER_ATTEMPTS = 3
OBJECTION = "Your answer is not valid:"


class Calls(Protocol):
    """Runs the calls of each reply, and adds the reply and the ended calls to the run's entries."""

    async def resume(self) -> None: ...
    async def run(self, turn: Turn) -> None: ...


class Loop(Driver):
    """The driver of an agent. It holds the agent's settings, checked and ready to use."""

    model: Model

    def __init__(
        self,
        model: Model,
        tools: Mapping[str, Tool[..., Any]],
        instructions: Instructions,
        output: OutputType,
        limits: Limits,
    ) -> None:
        super().__init__(tools, limits, model)
        self._instructions, self._output = instructions, output

    async def run(self, setting: Setting, claim: Claim) -> RunResult[Any]:
        return await self.converse(setting, claim, Batches(setting, claim.entries), steering.may_have_message)

    async def converse(
        self, setting: Setting, claim: Claim, batches: Calls, may_have_message: Callable[[Setting], bool]
    ) -> RunResult[Any]:
        """Run the loop. A replay passes its own `batches` and `may_have_message`, which answer from the record."""
        session, budget, entries = setting.session, setting.budget, claim.entries
        asker = Asker(setting, claim, self.model, self._instructions, self._output.instructions, self.limits)
        await batches.resume()
        rejected = 0
        while rejected < _ANSWER_ATTEMPTS:
            if may_have_message(setting):
                entries += await steering.read_messages(setting)
            if (turn := await asker.ask()).calls:
                await batches.run(turn)
                continue
            assert turn.reply
            text = turn.reply.content or ""
            try:
                check_is_answer(text, self.tools, self._output.fields)
                output = self.read_output(text)
            except InvalidAnswer as invalid:
                entries += await session.write(runs.reject, setting.tenure, turn, self._objection(invalid))
                rejected, problem = rejected + 1, str(invalid)
                continue
            reply, *messages = await session.finish(output, runs.complete, setting.tenure, turn)
            entries += [reply, *messages]
            if not messages:
                return transcript.result_of(setting.tenure.run_id, entries, output, budget.usage())
            session.released, rejected = False, 0  # A message came first, so the run is not complete after all.
            observing.heard(setting, len(messages))
        remedy = "a simpler output_type or another model" if self._output.instructions else "another model"
        raise ModelError(
            f"The model's last {_ANSWER_ATTEMPTS} answers were not valid. The last one: {problem}. "
            f"Call again for more tries, perhaps with {remedy}."
        )

    def read_output(self, text: str) -> Any:
        return self._output.read(text)

    def _objection(self, invalid: InvalidAnswer) -> PromptEntry:
        words = f"{OBJECTION} {invalid}. Answer again"
        words += ", with only JSON of the schema you were given." if self._output.instructions else "."
        if self.tools:
            words += " If you need a tool first, make a real tool call."
        return PromptEntry(storable(words))
