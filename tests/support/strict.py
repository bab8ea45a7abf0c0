"""What providers demand of a history, checked on Chat Completions messages.

Mistral's rules are its own validator. The others are written from the providers' API references and error messages.
"""

import json
import re

from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.protocol.instruct.validator import ValidationMode, get_validator
from mistral_common.tokens.tokenizers.base import TokenizerVersion


def check(messages):
    """The rules for what any model is given."""
    for rules in (openai, anthropic, gemini, chat_templates):
        rules(messages)
    mistral(messages, TokenizerVersion.v13)


def mistral(messages, version):
    """Before version 13, an id must also be nine letters and digits."""
    request = ChatCompletionRequest.from_openai(messages=json.loads(json.dumps(messages)), model="mistral")
    get_validator(version, ValidationMode.serving).validate_request(request)


def calls_in(messages):
    return [call for message in messages for call in message.get("tool_calls", ())]


def parts_of(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def openai(messages):
    for call in calls_in(messages):
        assert re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", call["function"]["name"])
        assert len(call["id"]) <= 40
        assert call["type"] == "function"
    for message in messages:
        assert message.get("tool_calls") != []
        assert message["content"] is not None or message.get("tool_calls")
        assert message["role"] == "user" or all(part["type"] == "text" for part in parts_of(message))


def anthropic(messages):
    ids = [call["id"] for call in calls_in(messages)]
    assert len(ids) == len(set(ids))
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]+", call_id) for call_id in ids)
    assert all(isinstance(json.loads(call["function"]["arguments"]), dict) for call in calls_in(messages))
    assert messages[-1]["role"] in ("user", "tool")
    for message in messages:
        assert parts_of(message) or message.get("tool_calls")
        assert all(part["text"].strip() for part in parts_of(message) if part["type"] == "text")


def gemini(messages):
    """A call follows the user or a result, and its results follow it at once, as many and in the same order."""
    waiting, previous = [], None
    for message in messages:
        if message["role"] == "tool":
            assert message["tool_call_id"] == waiting.pop(0)
        else:
            assert not waiting
            waiting = [call["id"] for call in calls_in([message])]
            assert not waiting or previous in ("user", "tool")
        previous = message["role"]
    assert not waiting
    assert all(re.match("[a-zA-Z_]", call["function"]["name"]) for call in calls_in(messages))


def chat_templates(messages):
    """Those of Mistral's and Gemma's open models raise unless the roles alternate, calls and results aside."""
    roles = "".join("c" if message.get("tool_calls") else message["role"][0] for message in messages)
    assert re.fullmatch("s?(u(ct+)*a)*u(ct+)*", roles), roles
