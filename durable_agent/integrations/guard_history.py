"""The conversation that a framework shows its model, reduced to the tool calls and whether each has an answer.

Here a *mark* is a text that names one of the framework's calls. The journal keeps it with the run that answered the
call. A call id alone would not do, since some model providers use the same ids in every reply.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any, Literal, NamedTuple

from durable_agent import forms
from durable_agent.tools.arguments import read_arguments
from durable_agent.transcript import arguments_of

Answer = Literal["result", "failure", "none"]


@dataclass(slots=True)
class _Call:
    tool: str
    args: Any
    reply: int
    answer: Answer = "none"


class Turn(NamedTuple):
    """A user's request within a conversation."""

    words: str
    """A digest of what the user has said so far."""
    message_id: str | None
    has_known_end: bool
    """True if the guard will be told when the agent has answered the request."""


@dataclass(slots=True)
class History:
    """The calls that the model has seen, as of the call that is being made.

    An adapter fills it by reporting the messages in order, through `replied`, `asked` and `answered`.
    """

    reply: Hashable
    """An id that the parallel calls of the current reply share, and no other reply of the execution has."""
    turn: Turn | None = None
    """The user's current request. It is set only if the `work_id` names a whole conversation, and not one request."""
    omits_this_execution: bool = False
    """True if the framework does not reveal the messages of the current execution, although its model sees them."""
    progress: str | None = None
    """For such a framework, a fingerprint of the replies so far, which identifies a run resumed from a saved state."""
    earlier_progress: Collection[str] = ()
    """The value that `progress` had at each earlier reply."""
    as_recorded: Callable[[Any], Any] = lambda args: args
    """The function with which the adapter rewrites the current tool's arguments before the guard sees them."""
    _by_id: dict[str, list[_Call]] = field(default_factory=dict)
    _by_form: dict[str, dict[str, list[_Call]]] = field(default_factory=dict)
    _latest: list[_Call] = field(default_factory=list)
    _replies: int = 0
    _finished: dict[str, set[str]] = field(default_factory=dict)

    def replied(self) -> None:
        """Record that a reply of the model begins."""
        self._replies += 1
        self._latest = []

    def asked(self, call_id: str, tool: str, args: Any) -> None:
        """Record a tool call of the latest reply."""
        self._latest.append(call := _Call(tool, args, self._replies))
        self._by_id.setdefault(call_id, []).append(call)

    def answered(self, call_id: str, *, failed: bool) -> None:
        """Record that the latest call with this id has a result or a failure."""
        if calls := self._by_id.get(call_id):
            calls[-1].answer = "failure" if failed else "result"

    @property
    def is_kept(self) -> bool:
        """False if the history says nothing about what the model has seen, as in a graph that keeps no messages."""
        return self.omits_this_execution or bool(self._by_id)

    def mark(self, call_id: str, tool: str, args: Any) -> str:
        """Return the mark of the call that is being made, by which it can be found in later histories."""
        calls = self._by_id.get(call_id, [])
        # A hook may have changed the arguments, but it is the model's own that stay in the history.
        *earlier, current = calls if calls and self._is_current(calls[-1]) else [*calls, _Call(tool, args, 0)]
        form = _form(current)
        return f"{form} {sum(_form(call) == form for call in earlier)} {call_id}"

    def answer_to(self, mark: str) -> Answer | None:
        """Return how the call with this mark was answered, or None if no earlier reply has that call."""
        form, number, call_id = mark.split(" ", 2)
        if call_id not in self._by_form:
            self._by_form[call_id] = defaultdict(list)
            for call in filterfalse(self._is_current, self._by_id.get(call_id, ())):
                self._by_form[call_id][_form(call)].append(call)
        calls = self._by_form[call_id][form]
        return calls[int(number)].answer if int(number) < len(calls) else None

    def shows_result_of(self, tool: str, form: str) -> bool:
        """Return True if the history has a result for a call of the tool whose arguments have this `form_of`.

        This serves recorded calls that have no marks.
        """
        if tool not in self._finished:
            calls = (call for calls in self._by_id.values() for call in calls if call.answer == "result")
            self._finished[tool] = {form_of(self.as_recorded(call.args)) for call in calls if call.tool == tool}
        return form in self._finished[tool]

    def parallel(self, tool: str) -> set[str]:
        """Return the `form_of` the arguments of each call of the tool in the current reply."""
        calls = (call for call in self._latest if call.tool == tool and self._is_current(call))
        return {form_of(self.as_recorded(call.args)) for call in calls}

    def _is_current(self, call: _Call) -> bool:
        return call.reply == self._replies and call.answer == "none" and not self.omits_this_execution


def form_of(args: Any) -> str:
    """Return a text that is equal for the same JSON arguments, whether they are given as text or as a dict."""
    return forms.exact(arguments_of(read_arguments(args)[0]))


def _form(call: _Call) -> str:
    return forms.digest(call.tool + form_of(call.args))
