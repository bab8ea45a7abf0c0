"""The package uses no private name of another library, since any release of that library may take it away."""

import ast
import re
from pathlib import Path

import pytest

import durable_agent

PRIVATE = re.compile(r"_[a-zA-Z]\w*")

# These start with an underscore, but their libraries document them.
DOCUMENTED = {
    *("_asdict", "_field_defaults", "_fields", "_make", "_replace"),  # Named tuples, and SQLAlchemy's rows.
    "_current_frames",  # sys
    "_exit",  # os
    "_get_running_loop",  # asyncio
    "_meta",  # Django's models
}
# No public name answers these questions. Each is read by `getattr` with a default, so its loss raises nothing.
TOLERATED = {
    "_client",  # Whether the user gave an OpenAI client a transport of their own.
}


def defined_in(tree):
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
                yield name
            case ast.Name(id=name, ctx=ast.Store()) | ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def foreign_names(tree, own):
    """The private names that a module imports, or reads from an object although the package never defines them."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                names = [part for alias in aliases for part in alias.name.split(".")]
            case ast.ImportFrom(module=str(module), names=aliases) if not module.startswith("durable_agent"):
                names = [*module.split("."), *(alias.name for alias in aliases)]
            case ast.Attribute(attr=name) if name not in own:
                names = [name]
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(str(name)), *_]):
                names = [] if name in own | TOLERATED else [name]
            case _:
                names = []
        yield from (name for name in names if PRIVATE.fullmatch(name) and name not in DOCUMENTED)


def test_package_uses_no_private_name_of_another_library():
    trees = {path: ast.parse(path.read_text()) for path in Path(durable_agent.__file__).parent.rglob("*.py")}
    own = {name for tree in trees.values() for name in defined_in(tree)}
    assert [(path.name, name) for path, tree in trees.items() for name in foreign_names(tree, own)] == []


@pytest.mark.parametrize(
    "code",
    [
        "from openai._streaming import SSEDecoder",
        "import agents.util._approvals",
        "from agents.tool import _Invoker",
        "scope._child_scopes",
        "getattr(scope, '_child_scopes', None)",
        "client._client",
    ],
)
def test_each_way_to_use_a_private_name_is_found(code):
    assert list(foreign_names(ast.parse(code), own=set()))
