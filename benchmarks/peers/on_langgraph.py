"""LangGraph: a graph of two nodes on the sync `SqliteSaver`.

At its best the messages are plain dicts in a `DeltaChannel` that never takes a snapshot. At its default they go
through `add_messages`, and each checkpoint holds them all. Both have `durability="sync"`, since otherwise the next
step starts before the last one is on disk.
"""

import sqlite3
from collections.abc import Sequence
from itertools import chain
from typing import Annotated, Any, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Command, RetryPolicy

from benchmarks.peers.world import PATIENCE, World, expect_sqlite_syncs, in_threads


def _extended(messages: list[Any], writes: Sequence[list[Any]]) -> list[Any]:
    return [*messages, *chain.from_iterable(writes)]


def _kept_plain(message: dict[str, Any]) -> dict[str, Any]:
    """A `DeltaChannel` turns a dict that has a "role" into a message object, which costs time and space."""
    return {"by": message.pop("role"), **message}


class DeltaState(TypedDict):
    messages: Annotated[list[Any], DeltaChannel(_extended, snapshot_frequency=10**9)]


class System:
    def __init__(self, variant: str, world: World) -> None:
        self._field = field = dict.get if variant == "best" else getattr
        self._message = message = _kept_plain if variant == "best" else dict

        # A conditional edge would read the state a second time, which `Command` spares it.
        def model(state: Any) -> Command[Any]:
            messages = state["messages"]
            reply = world.reply(field(messages[0], "content"), len(messages) // 2)
            return Command(update={"messages": [message(reply)]}, goto="tool" if "tool_calls" in reply else END)

        def tool(state: Any) -> dict[str, Any]:
            return {"messages": [message(world.observe(field(state["messages"][-1], "tool_calls")[0]))]}

        retry = RetryPolicy(initial_interval=0.01, jitter=False, retry_on=TimeoutError)
        graph = StateGraph(DeltaState if variant == "best" else MessagesState)
        graph.add_node("model", model)
        graph.add_node("tool", tool, retry_policy=retry if world.mishap == "timeout" else None)
        graph.add_edge(START, "model")
        graph.add_edge("tool", "model")
        self._graph = graph.compile()

    def open(self, location: str) -> None:
        self._connection = sqlite3.connect(location, check_same_thread=False, timeout=PATIENCE)
        self._connection.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")
        saver = SqliteSaver(self._connection)
        saver.setup()
        # Compiling is part of defining the agent, so it was done before there was a saver to give it.
        self._graph.checkpointer = saver

    def run(self, orders: list[str]) -> list[str]:
        return in_threads(self._run, orders)

    def _run(self, order: str) -> str:
        return self._invoke(order, {"messages": [self._message({"role": "user", "content": order})]})

    def resume(self, order: str) -> str:
        return self._invoke(order, None)

    def fork(self, order: str) -> str:
        *_, first = (state for state in self._graph.get_state_history(_config(order)) if state.next == ("model",))
        return self._invoke(order, None, self._graph.update_state(first.config, {"messages": []}))

    def next_turn(self, order: str) -> str:
        return self._run(order)

    def _invoke(self, order: str, given: dict[str, Any] | None, config: Any = None) -> str:
        state = self._graph.invoke(given, config or _config(order), durability="sync")
        return self._field(state["messages"][-1], "content")

    def recorded(self, order: str) -> list[str]:
        messages = self._graph.get_state(_config(order)).values["messages"]
        return [self._field(message, "content") for message in messages[2::2]]

    def check_syncs(self) -> None:
        expect_sqlite_syncs(lambda name: self._connection.execute(f"PRAGMA {name}").fetchone()[0])

    def close(self) -> None:
        self._connection.close()


def _config(order: str) -> Any:
    return {"configurable": {"thread_id": order}, "recursion_limit": 10**6}
