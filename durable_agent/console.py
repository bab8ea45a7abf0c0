"""`ConsolePrinter`, which prints a run's events for a person to read."""

import sys
import threading
from typing import TextIO

from durable_agent import events
from durable_agent.text import named, printable, shorten, to_json

_MARGIN = 13
_LONGEST_VALUE = 500


class ConsolePrinter:
    """An `on_event` callback that prints the model's thoughts, its calls and their results as they happen.

    Pass `on_event=ConsolePrinter()`. It writes to `file`, or by default to stdout. Several runs may share one printer.
    """

    def __init__(self, file: TextIO | None = None) -> None:
        self._file = file
        self._lock = threading.Lock()
        self._started: dict[tuple[str, int], str | None] = {}
        """The calls that are running, each with the name of its step if it has one."""
        self._streamed: set[str] = set()
        """The runs whose latest reply was printed as it came."""
        self._open_line: str | None = None
        """The run whose streamed text is on the unfinished last line, if any."""

    def __call__(self, event: events.Event) -> None:
        with self._lock:
            if not isinstance(event, events.TextDelta):
                self._end_line()
                for label, text in self._lines(event):
                    self._write(f"{label:<{_MARGIN}}{'(replayed) ' * event.replayed}{_indented(text)}\n")
                return
            if self._open_line != event.run_id:
                self._end_line()
                self._write("Thought".ljust(_MARGIN))
            self._open_line = event.run_id
            self._streamed.add(event.run_id)
            self._write(_indented(event.text))

    def _lines(self, event: events.Event) -> list[tuple[str, str]]:
        streamed = event.run_id in self._streamed
        if not (isinstance(event, events.ModelReplied) and event.final):
            self._streamed.discard(event.run_id)
        match event:
            case events.TextDiscarded():
                return [("Discarded", "That reply was cut short.")]
            case events.ModelReplied(text=str(text), final=False) if text.strip() and not streamed:
                return [("Thought", text.strip())]
            case events.CallStarted():
                self._started[event.run_id, event.call] = event.step
                return [_action(named(event.tool, event.step), event.args)]
            case events.AttemptFailed():
                doubt = " It may have had its effect." * event.in_doubt
                why = shorten(event.message, _LONGEST_VALUE)
                name = named(event.tool, self._started.get((event.run_id, event.call)))
                return [("Failure", f"{name}, attempt {event.attempt}: {why}{doubt}")]
            case events.CallFinished(outcome=outcome):
                call, name = (event.run_id, event.call), named(outcome.tool, outcome.step)
                action = [] if call in self._started else [_action(name, outcome.args)]
                self._started.pop(call, None)
                return [*action, ("Observation", f"{name}: {shorten(outcome.observation, _LONGEST_VALUE)}")]
            case events.MessageSent():
                return [("Message", shorten(event.text, _LONGEST_VALUE))]
            case events.RunPaused() if event.questions:
                return [("Paused", f"Open questions: {', '.join(map(str, event.questions))}.")]
            case events.RunPaused():
                return [("Paused", "It waits for a time, a result or a nested run.")]
            case events.RunCompleted():
                return [("Answer", "As above." if streamed else str(event.output))]
            case events.RunFailed():
                return [("Failed", event.error)]
            case events.RunCancelled():
                return [("Cancelled", "The run was ended for good.")]
        return []

    def _end_line(self) -> None:
        if self._open_line is not None:
            self._open_line = None
            self._write("\n")

    def _write(self, text: str) -> None:
        file = self._file or sys.stdout
        encoding = getattr(file, "encoding", None) or "utf-8"
        file.write(text.encode(encoding, "backslashreplace").decode(encoding))
        file.flush()


def _action(tool: str, args: object) -> tuple[str, str]:
    return "Action", f"{tool} {shorten(to_json(args), _LONGEST_VALUE)}"


def _indented(text: str) -> str:
    """Indent every further line. Only labels reach the margin, so a model's words cannot pass for an observation."""
    return printable(text).replace("\n", "\n" + " " * _MARGIN)
