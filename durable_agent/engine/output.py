"""Typed answers: what the model is asked for, and how its answer is read.

The schema goes in the instructions. A provider's own JSON mode would be stricter, but many servers stop
calling tools when it is on.
"""

import functools
import re
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from durable_agent.errors import InvalidInputError
from durable_agent.text import to_json
from durable_agent.tools import decimals, unusable
from durable_agent.tools.parameters import complaint


class InvalidAnswer(Exception):
    """Its message is for the model."""


class OutputType:
    def __init__(self, kind: Any) -> None:
        self._adapter: TypeAdapter[Any] | None = None
        self.instructions = ""
        if kind is str:
            return
        try:
            self._adapter = TypeAdapter(kind)
            schema = to_json(self._adapter.json_schema())
        except (PydanticUserError, TypeError, AttributeError, NameError, SyntaxError) as error:
            raise InvalidInputError(
                f"output_type must be a type that JSON can express; got {kind!r} "
                f"({unusable.reason(error)}). {unusable.REMEDY}"
            ) from None
        self.instructions = f"Your final answer must be only a JSON value, with no other text, of this schema: {schema}"

    def read(self, answer: str) -> Any:
        if not self._adapter:
            return answer
        text = answer.strip()
        # Models like to fence their JSON, and to leave the quotes off a lone string.
        fenced = re.findall(r"^```(?:json)?[ \t]*\r?\n(.*?)```", text, re.DOTALL | re.MULTILINE | re.IGNORECASE)
        try:
            return self._validate(fenced[0] if len(fenced) == 1 and text[0] not in '{["' else text)
        except ValidationError as error:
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


_known = functools.lru_cache(maxsize=256, typed=True)(OutputType)


def output_type_of(kind: Any) -> OutputType:
    """Building a schema costs more than a step, and `run_durable` brings its type anew with every run."""
    try:
        hash(kind)
    except TypeError:
        return OutputType(kind)
    return _known(kind)
