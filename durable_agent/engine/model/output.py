"""Typed answers: what the model is asked for, and how its answer is read.

The schema goes in the instructions. A provider's own JSON mode would be stricter, but many servers stop
calling tools when it is on.
"""

import functools
import json
import re
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from durable_agent.engine.model.answers import InvalidAnswer, without_thinking
from durable_agent.errors import InvalidInputError
from durable_agent.text import to_json
from durable_agent.tools import decimals, unusable
from durable_agent.tools.parameters import complaint

_FENCE = re.compile(r"^```(?:json)?[ \t]*\r?\n(.*?)```", re.DOTALL | re.MULTILINE | re.IGNORECASE)
_FIELD = re.compile(r'\{\s*"[^"\n]*"\s*:')


class OutputType:
    """An agent's `output_type`: the instructions that ask for it, and the parser for the answer."""

    def __init__(self, kind: Any) -> None:
        self._adapter: TypeAdapter[Any] | None = None
        self.instructions = ""
        self.fields: frozenset[str] = frozenset()
        """The names of the type's fields, at any depth."""
        if kind is str:
            return
        try:
            self._adapter = TypeAdapter(kind)
            described = self._adapter.json_schema()
            schema = to_json(described)
        except (PydanticUserError, TypeError, AttributeError, NameError, SyntaxError) as error:
            raise InvalidInputError(
                f"output_type must be a type that JSON can express; got {kind!r} "
                f"({unusable.reason(error)}). {unusable.REMEDY}"
            ) from None
        objects = [described, *described.get("$defs", {}).values()]
        self.fields = frozenset(name for each in objects for name in each.get("properties", ()))
        self.instructions = f"Your final answer must be only a JSON value, with no other text, of this schema: {schema}"

    def read(self, answer: str) -> Any:
        """Return the answer as the output type, or raise `InvalidAnswer`."""
        if not self._adapter:
            return answer
        text = without_thinking(answer)
        try:
            return self._validate(_unfenced(text))
        except ValidationError as error:
            # Models like to leave the quotes off a lone string.
            if error.errors()[0]["type"] == "json_invalid" and not text.startswith(("{", "[", "`", '"')):
                with suppress(ValidationError):
                    return self._validate(to_json(text))
            raise InvalidAnswer(complaint(error)) from None

    def _validate(self, text: str) -> Any:
        assert self._adapter
        value = self._adapter.validate_json(text)
        if not decimals.may_be_rounded(text):
            return value
        fields = self._adapter.dump_python(value, warnings=False)
        return self._adapter.validate_json(decimals.quote_rounded(text, fields))


def _unfenced(text: str) -> str:
    """Return the JSON inside a code fence. Raise if the words around it hold more JSON: either may be a draft."""
    pieces = _FENCE.split(text)
    if len(pieces) != 3 or text[0] in '{["':
        return text
    before, fenced, after = pieces
    around = f"{before}\n{after}"
    line_ends = (line.rpartition(": ")[2].strip(" .`*") for line in around.splitlines())
    if _FIELD.search(around) or ((kind := _json_type(fenced)) and kind in map(_json_type, line_ends)):
        raise InvalidAnswer("it holds more than one JSON value")
    return str(fenced)


def _json_type(text: str) -> type | None:
    try:
        return type(json.loads(text, parse_int=float))
    except (ValueError, RecursionError):
        return None


_known = functools.lru_cache(maxsize=256, typed=True)(OutputType)


def output_type_of(kind: Any) -> OutputType:
    """Return a cached `OutputType`. A schema costs more than a step, and `run_durable` would build one for each run."""
    try:
        hash(kind)
    except TypeError:
        return OutputType(kind)
    return _known(kind)
