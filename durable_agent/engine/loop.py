"""The ReAct loop: ask the model, see its calls through, and again until it answers."""

from typing import Any

from durable_agent import transcript
from durable_agent.engine.calls.batches import Batches
from durable_agent.engine.model.answers import InvalidAnswer, check_is_answer
from durable_agent.engine.model.asking import Asker
from durable_agent.engine.setting import Setting
from durable_agent.errors import ModelError
from durable_agent.journal.transitions import runs
from durable_agent.journal.transitions.calls import Turn
from durable_agent.journal.transitions.runs import Claim
from durable_agent.records import RunResult
from durable_agent.text import storable
from durable_agent.transcript import Entry

_ANSWER_ATTEMPTS = 3


class Loop:
    def __init__(self, setting: Setting, claim: Claim) -> None:
        self._setting, self._session, self._tenure = setting, setting.session, setting.tenure
        self._asker = Asker(setting, claim)
        self._entries = claim.entries
        self._invalid_answers = 0

    async def run(self) -> RunResult[Any]:
        budget, batches = self._setting.budget, Batches(self._setting, self._entries)
        step = budget.earlier_replies
        await batches.resume()
        while True:
            budget.take_step()
            turn = await self._asker.ask(step)
            assert turn.reply
            step += 1
            budget.add(turn.reply)
            if turn.calls:
                await batches.run(turn)
            elif result := await self._take_answer(turn, turn.reply.content or ""):
                return result

    async def _take_answer(self, turn: Turn, text: str) -> RunResult[Any] | None:
        definition = self._setting.definition
        try:
            check_is_answer(text, definition.tools, definition.output.fields)
            output = definition.output.read(text)
        except InvalidAnswer as invalid:
            await self._ask_again(turn, invalid)
            return None
        self._session.answered(output)
        self._entries += await self._session.write(runs.complete, self._tenure, turn)
        self._session.released = True
        return transcript.result_of(self._tenure.run_id, self._entries, output, self._setting.budget.usage())

    async def _ask_again(self, turn: Turn, invalid: InvalidAnswer) -> None:
        definition = self._setting.definition
        is_typed = bool(definition.output.instructions)
        words = f"Your answer is not valid: {invalid}. Answer again"
        words += ", with only JSON of the schema you were given." if is_typed else "."
        if definition.tools:
            words += " If you need a tool first, make a real tool call."
        self._entries += await self._session.write(runs.reject, self._tenure, turn, Entry(0, "prompt", storable(words)))
        self._invalid_answers += 1
        if self._invalid_answers >= _ANSWER_ATTEMPTS:
            remedy = "a simpler output_type or another model" if is_typed else "another model"
            raise ModelError(
                f"The model's last {_ANSWER_ATTEMPTS} answers were not valid. The last one: {invalid}. "
                f"Call again for more tries, perhaps with {remedy}."
            ) from None
