"""A registry of this process's tools that have an undo. It serves the steps that a workflow's replay does not reach.

An undo made with the wrong tool could pay the wrong customer, so a tool is found only if no other could be meant.
"""

import inspect
import sys
import threading
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from durable_agent.tools.parameters import is_unbound_method

if TYPE_CHECKING:
    from durable_agent.tools.definition import Tool

_defined: "dict[tuple[str, str], weakref.WeakSet[Tool[..., Any]]]" = {}
_lock = threading.Lock()


def note(tool: "Tool[..., Any]") -> None:
    """Add a tool that has an undo to the registry."""
    with _lock:
        _defined.setdefault((tool.name, tool.qualname), weakref.WeakSet()).add(tool)


def find(name: str, kept: Mapping[str, Any]) -> "Tool[..., Any] | None":
    """Return the tool that made a call under this name, or None if that is not certain.

    `kept` is what the journal keeps for that call's undo, from `undo.received`.
    """
    with _lock:
        found = list(_defined.get((name, kept.get("function", "")), ()))
    if len(found) != 1:
        return None
    [tool] = found
    assert tool.undo
    # A script is `__main__` in one process, and has its own name in a worker that imports it.
    modules = {kept.get("module"), tool.__module__}
    if (len(modules) > 1 and "__main__" not in modules) or tool.undo.name != kept["undo"]:
        return None
    is_global = getattr(sys.modules.get(tool.__module__), tool.qualname, None) is tool
    for each in (tool, tool.undo):
        hooks = (each.options.recover, each.options.needs_approval, each.options.idempotency_key)
        if not all(map(_holds_nothing, (each.function, *filter(callable, hooks)))):
            return None
        if each.options.transaction is not None and not is_global:
            return None  # A factory may give each customer's tool a database of its own.
    return tool


def _holds_nothing(function: Any) -> bool:
    """Return True if the function carries no state of its own.

    A closure, a method, a partial or the default of a local function may hold one customer's account.
    """
    if not inspect.isfunction(function) or function.__closure__ or is_unbound_method(function):
        return False
    return "<" not in function.__qualname__ or not (function.__defaults__ or function.__kwdefaults__)
