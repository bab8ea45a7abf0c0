"""The driver of a workflow: execute its function, settle what that leaves open, and record its output."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Mapping
from decimal import Decimal
from typing import Any

from pydantic import ValidationError

from durable_agent import credentials, forms, transcript
from durable_agent.engine.driver import Driver
from durable_agent.engine.limits import Limits
from durable_agent.engine.model.answers import InvalidAnswer
from durable_agent.engine.runtime.session import caught
from durable_agent.engine.setting import Setting
from durable_agent.engine.workflow.execution import Execution
from durable_agent.engine.workflow.steps import Step, Steps
from durable_agent.entries import CallEntry, Entry, PromptEntry, Result
from durable_agent.errors import CodeChangedError, InvalidInputError
from durable_agent.journal.transitions import workflows
from durable_agent.journal.transitions.runs import Claim
from durable_agent.records import COMPLETION, RunResult, Usage, is_completion
from durable_agent.text import plural, storable, to_json
from durable_agent.tools import given, identity
from durable_agent.tools.definition import Tool, tool
from durable_agent.tools.given import ResultType
from durable_agent.tools.parameters import complaint

_Body = Callable[[Execution, dict[str, Any]], Coroutine[Any, Any, Any]]
"""A function that calls the user's workflow with its validated arguments."""

_MOST_NAMED = 20


@tool(side_effect=False, name=COMPLETION)
async def _complete(unreached: list[str]) -> str:
    """Stand in for completing the run, so that a person can be asked to approve that like any call."""
    return "The run may complete."


class WorkflowDriver(Driver):
    """Drives the runs of one workflow. `signature` is a tool with the function's parameters, and is never called."""

    def __init__(self, signature: Tool[..., Any], body: _Body, output: ResultType, limits: Limits) -> None:
        super().__init__({}, limits)
        self.signature, self._body, self.output = signature, body, output

    def prompt_for(self, text: str) -> PromptEntry:
        """Return a run's first entry, which holds its JSON arguments, so that its id is refused for other arguments."""
        name, parameters = self.signature.name, self.signature.parameters
        meaning = identity.meaning(name, identity.read(parameters, text, parameters.validate(text)))
        secrets = self.signature.secrecy.declared(text)
        data = {"workflow": name, "args": text, "secrets": secrets, "meaning": meaning}
        return PromptEntry(f"{name} {transcript.quoted(text, secrets)}", storable(to_json(data)))

    async def run(self, setting: Setting, claim: Claim) -> RunResult[Any]:
        run_id = setting.tenure.run_id
        _, hidden = transcript.workflow_arguments(claim.entries[0])
        steps = Steps(run_id, claim.entries, claim.is_step)
        execution = Execution(setting, steps, hidden)
        try:
            output, text = await self.output_of(execution, claim.entries)
            await _settle(execution)
        finally:
            await execution.close()
        shown = credentials.remove(text, hidden)
        await setting.session.finish(output, workflows.complete, setting.tenure, text, shown)
        return _result(run_id, output, setting.budget.usage(), [steps.calls[seq] for seq in sorted(steps.calls)])

    async def output_of(self, execution: Execution, entries: list[Entry]) -> tuple[Any, str]:
        """Execute the function, and return its output both as its declared type and as JSON."""
        run_id = execution.setting.tenure.run_id
        values = self._values(run_id, entries)
        returned = await execution.run(lambda: self._body(execution, values))
        text = storable(given.as_json(returned, f"The output of run {run_id!r}"))
        try:
            output = self.read_output(text)
        except InvalidAnswer as invalid:
            raise InvalidInputError(
                f"The output of run {run_id!r} does not fit the return type of {self.signature.name}: {invalid}. "
                "Correct the one or the other, and call again."
            ) from None
        return output, text

    async def recall(self, setting: Setting, entries: list[Entry]) -> Mapping[int, Tool[..., Any]]:
        """Replay the function until it has reached the recorded steps, since a workflow does not list its tools."""
        steps = Steps(setting.tenure.run_id, entries, is_nested=False)
        execution = Execution(setting, steps, only_recalls=True)
        wanted = [call for call in steps.unreached() if (call.effect or call.child) and not call.is_engines]
        try:
            if wanted:
                await self.retrace(execution, entries, wanted)
        except Exception as error:
            # The run may have been cancelled because of this very error. The tools found so far still count.
            if not execution.has_failed_with(error):
                raise
        if not all(map(steps.is_reached, wanted)):
            setting.require_deps("its workflow")
        return {seq: made for seq, call in steps.calls.items() if (made := steps.tool_of(call))}

    async def retrace(self, execution: Execution, entries: list[Entry], wanted: list[CallEntry]) -> list[Any]:
        """Run the function in an execution that only recalls, until it has reached the `wanted` steps or cannot.

        Return a list that holds what the function returned or raised, or an empty list if it did not finish.
        """

        async def body() -> Any:
            return await self._body(execution, self._values(execution.setting.tenure.run_id, entries))

        async def replay() -> list[Any]:
            function = asyncio.create_task(caught(body()))
            function.add_done_callback(lambda _: execution.is_held.set())
            try:
                await execution.is_held.wait()
                await execution.let_branches_run(execution.steps.have_been_reached(wanted))
                return [function.result()] if function.done() else []
            finally:
                function.cancel()

        try:
            return await execution.run(replay)
        finally:
            await execution.close()

    def _values(self, run_id: str, entries: list[Entry]) -> dict[str, Any]:
        _, hidden = transcript.workflow_arguments(entries[0])
        credentials.remember_arguments(hidden)  # The function may quote one in an exception.
        try:
            return self.signature.parameters.validate(json.loads(entries[0].data or "")["args"])
        except ValidationError as error:
            raise CodeChangedError(
                f"The arguments with which run {run_id!r} was started no longer fit {self.signature.name}: "
                f"{credentials.redact(complaint(error), *hidden)}. Resume it with code that takes them, or cancel it."
            ) from None

    def read_output(self, text: str) -> Any:
        try:
            return self.output.read(Result(text, "json"))
        except ValidationError as error:
            raise InvalidAnswer(complaint(error)) from None

    def recorded(self, run_id: str, claim: Claim) -> RunResult[Any]:
        try:
            output = self.read_output(json.loads(claim.entries[-1].data or "")["output"])
        except InvalidAnswer as invalid:
            raise InvalidInputError(
                f"Run {run_id!r} has completed, and its output does not fit this return type: {invalid}. "
                "Use the type that it ran with, or none to get its JSON."
            ) from None
        usage = claim.below.usage + Usage(cost=Decimal(0))
        return _result(run_id, output, usage, [entry for entry in claim.entries if entry.kind == "tool"])


def _result(run_id: str, output: Any, usage: Usage, calls: list[CallEntry]) -> RunResult[Any]:
    return RunResult(run_id, output, [], usage, list(map(transcript.outcome_of, calls)))


async def _settle(execution: Execution) -> None:
    """Give each open step an outcome after the function has returned.

    If the function did not reach a recorded step that has a side effect, ask a person before the run completes.
    """
    steps, setting = execution.steps, execution.setting

    async def drop() -> workflows.Leftovers:
        unreached = [call.seq for call in steps.unreached() if not is_completion(call)]
        left = await setting.session.write(
            workflows.drop_unstarted, setting.tenure, list(execution.stuck), unreached, False
        )
        for call in left.calls:
            steps.calls[call.seq] = call
            if call.category:
                execution.stuck.pop(call.seq, None)
        return left

    if not (execution.stuck or steps.unreached()):
        return
    while (left := await drop()).started or execution.stuck:
        for seq in left.started:
            execution.start(Step(None, steps.calls[seq]))
        await execution.settle()
    reused = steps.reused()
    if forgotten := [steps.calls[seq] for seq in left.effects if steps.calls[seq].ref not in reused]:
        await _ask_to_complete(execution, [str(call.step) for call in forgotten])
    still_open = [call.seq for call in steps.unreached() if not call.category]
    left = await setting.session.write(workflows.drop_unstarted, setting.tenure, [], still_open, True)
    steps.calls |= {call.seq: call for call in left.calls}


async def _ask_to_complete(execution: Execution, names: list[str]) -> None:
    name = f"({COMPLETION} {forms.digest(forms.exact(names))[:8]})"
    step = Step(_complete, execution.steps.reach(name, _complete, {"unreached": names[:_MOST_NAMED]}))
    listed = ", ".join(map(repr, names[:_MOST_NAMED])) + (" and others" if names[_MOST_NAMED:] else "")
    step.concern = (
        f"its workflow has returned without reaching {plural(len(names), 'recorded step')} with a side effect: "
        f"{listed}. "
        "Approving completes the run: what those steps have done stands, and what they have not begun never will"
    )
    execution.start(step)
    await execution.settle()
    if step.call.category != "ok":
        raise CodeChangedError(
            f"Run {step.call.run_id!r} has returned without reaching the recorded step {names[0]!r}, and a person has "
            "said that it must not complete so. Resume it with code that reaches its steps, or cancel it."
        )
