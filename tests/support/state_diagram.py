"""Print the diagram of an effect's states for docs/concepts.md: python tests/support/state_diagram.py"""

from collections import defaultdict

from durable_agent.policy import TRANSITIONS

# The whole table has over thirty arrows, most of them for news that comes late. These are the everyday events of each
# state, and the table says where they lead.
EVERYDAY = {
    "free": {"Started"},
    "executing": {"Succeeded", "Unsent", "Refused", "Failed", "ProcessDied", "PassedDeadline"},
    "overdue": {"Succeeded", "Failed", "ProcessDied"},
    "doubt": {"Started", "Succeeded", "NotFound", "AnsweredDone", "AnsweredRetry", "AnsweredSkip", "AnsweredAbandon"},
    "retry": {"Started"},
    "done": {"UndoStarted"},
    "abandoned": set(),
    "undoing": {"Undone", "UndoMissed"},
}


def diagram():
    events = defaultdict(list)
    for (state, event), target in TRANSITIONS.items():
        if event.__name__ in EVERYDAY[state]:
            events[state, target].append(event.__name__)
    arrows = [f"    {state} --> {target}: {'<br>'.join(names)}" for (state, target), names in events.items()]
    return "\n".join(["stateDiagram-v2", "    [*] --> free", *arrows, ""])


if __name__ == "__main__":
    print(diagram(), end="")
