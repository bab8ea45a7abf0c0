"""Finds the tools, agents and functions that a workflow's code refers to, since a workflow has no list of its tools."""

import functools
import inspect
import site
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from durable_agent.runnable import Runnable
from durable_agent.tools.definition import Tool

_INSTALLED = tuple(site.getsitepackages())


def referred_to(workflow: Callable[..., Any]) -> Iterator[Any]:
    """Yield the tools, agents, workflows and functions that a workflow's function can reach by name.

    The search goes through helpers, closures, modules, objects and containers, but not into the functions of libraries.
    """
    own = _package_of(workflow.func if isinstance(workflow, functools.partial) else workflow)
    ahead: list[tuple[Any, frozenset[str]]] = [(workflow, frozenset())]
    seen: dict[tuple[int, frozenset[str]], Any] = {}
    while ahead:
        thing, names = ahead.pop()
        kind = type(thing)  # `isinstance` would wake up a lazy proxy, which may fail outside its framework.
        if kind in (FunctionType, MethodType) and (code := getattr(thing, "__code__", None)):
            names = frozenset(_names_in(code))
        if kind in (str, bytes, int, float, type(None)) or (id(thing), names) in seen:
            continue
        seen[id(thing), names] = thing  # The reference keeps the object alive, so that no other gets its id.
        if issubclass(kind, Tool | Runnable):
            yield thing
            continue
        if kind in (FunctionType, MethodType):
            if _package_of(thing) != own and _is_in_a_library(thing):
                continue
            yield thing
        ahead += ((part, names) for part in _parts(thing, names))


def _package_of(function: Any) -> str:
    return str(getattr(function, "__module__", "")).partition(".")[0]


def _is_in_a_library(function: Any) -> bool:
    path = getattr(sys.modules.get(_package_of(function)), "__file__", None) or ""
    return _package_of(function) in (*sys.stdlib_module_names, "durable_agent") or path.startswith(_INSTALLED)


def _parts(thing: Any, names: frozenset[str]) -> list[Any]:
    """Return the objects that `thing` leads to.

    `names` are the variables and attributes that are used by the function through which the search got here.
    """
    kind = type(thing)
    if kind is FunctionType:
        # A module that the function imports for itself is among its names too.
        found = [known[name] for known in (thing.__globals__, sys.modules) for name in names if name in known]
        for cell in thing.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                found.append(cell.cell_contents)
        return [*found, thing.__defaults__, thing.__kwdefaults__]
    if kind is MethodType:
        return [thing.__func__, thing.__self__]
    if kind is functools.partial:
        return [thing.func, thing.args, thing.keywords]
    if issubclass(kind, dict | list | tuple | set | frozenset):
        return list(thing.values() if issubclass(kind, dict) else thing)
    attributes = [inspect.getattr_static(thing, name, None) for name in names]
    # A method is bound, so that the attributes which it uses are looked for on this object.
    is_object = not issubclass(kind, type | ModuleType)
    return [MethodType(part, thing) if is_object and type(part) is FunctionType else part for part in attributes]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
