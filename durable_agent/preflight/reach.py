"""The tools, agents and functions that a workflow's code refers to. A workflow has no list of its tools."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from durable_agent.runnable import Runnable
from durable_agent.tools.definition import Tool

_NOT_THE_USERS = {*sys.stdlib_module_names, "durable_agent"} - {"__main__"}


def referred_to(function: Callable[..., Any]) -> Iterator[Any]:
    """Follows names through helpers, closures, modules, objects and containers. It calls nothing."""
    ahead: list[tuple[Any, frozenset[str]]] = [(function, frozenset())]
    seen: dict[tuple[int, frozenset[str]], Any] = {}
    while ahead:
        thing, names = ahead.pop()
        names = frozenset(_names_in(thing.__code__)) if inspect.isfunction(thing) else names
        if (id(thing), names) in seen:
            continue
        seen[id(thing), names] = thing  # It is kept, so that no other object can get its id.
        if isinstance(thing, Tool | Runnable):
            yield thing
            continue
        if inspect.isfunction(thing) or inspect.ismethod(thing):
            if str(thing.__module__).partition(".")[0] in _NOT_THE_USERS:
                continue
            yield thing
        ahead += ((part, names) for part in _parts(thing, names) if not isinstance(part, str | bytes | int | float))


def _parts(thing: Any, names: frozenset[str]) -> list[Any]:
    """`names` are those that the function which led here uses, as variables or as attributes."""
    if inspect.isfunction(thing):
        # A module that the function imports for itself is among its names too.
        found = [known[name] for known in (thing.__globals__, sys.modules) for name in names if name in known]
        for cell in thing.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                found.append(cell.cell_contents)
        return [*found, thing.__defaults__, thing.__kwdefaults__]
    if inspect.ismethod(thing):
        return [thing.__func__, thing.__self__]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, dict | list | tuple | set | frozenset):
        return list(thing.values() if isinstance(thing, dict) else thing)
    return [inspect.getattr_static(thing, name, None) for name in names]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
