"""Which conversation, and which turn of it, a LangGraph tool call belongs to."""

import hashlib
import json
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_messages

from durable_agent.errors import InvalidInputError


def thread_of(runtime: Any) -> str:
    thread_id = runtime.config.get("configurable", {}).get("thread_id")
    if thread_id is None:
        raise _cannot_tell('Pass {"configurable": {"thread_id": ...}} as the config')
    return str(thread_id)


def turn_of(runtime: Any) -> str:
    """A hash of the conversation up to the user's latest input. Message ids are left out, since each invoke makes new.

    After a crash, a checkpointer appends the same input to the turn that was cut short. That starts no new turn.
    """
    going_on = {tool.name for tool in runtime.tools if not tool.return_direct}
    said: list[object] = []
    start, unanswered = 0, None
    for by_agent, group in groupby(_messages(runtime.state), lambda each: isinstance(each, AIMessage | ToolMessage)):
        messages = list(group)
        words = [json.dumps([message.type, message.content], default=str) for message in messages]
        if by_agent:
            said += words
            if _ends_turn(messages[-1], going_on):
                unanswered = None
        elif (given := list(dict.fromkeys(words))) != unanswered:
            said += given
            start, unanswered = len(said), given
    if not start:
        raise _cannot_tell('Keep the user\'s messages in the state, under "messages"')
    return hashlib.sha256(json.dumps(said[:start]).encode()).hexdigest()


def _messages(state: Any) -> list[BaseMessage]:
    found = state.get("messages") if isinstance(state, Mapping) else getattr(state, "messages", state)
    return convert_to_messages(found) if isinstance(found, list | tuple) else []


def _ends_turn(last: BaseMessage, going_on: set[str]) -> bool:
    """A structured answer, like the result of a `return_direct` tool, is a tool message."""
    return not last.tool_calls if isinstance(last, AIMessage) else last.name not in going_on


def _cannot_tell(remedy: str) -> InvalidInputError:
    return InvalidInputError(
        f"The guard cannot tell which work this is, so nothing was run. {remedy}, or give the guard a work_id."
    )
