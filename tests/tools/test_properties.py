"""Properties of the canonical hash and of what the journal gives back, and the keys that must never change."""

import json
import unicodedata
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from itertools import count
from typing import Any, Literal
from uuid import UUID

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from world import BY_ORDER, REFUND, Gateway, Listener, asked, run

from durable_agent import ToolCall, forms, tool
from durable_agent.testing import call
from durable_agent.tools.reading import plain

seeded = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))


def canonical(value):
    return forms.exact(plain(value))


def json_values(text, numbers):
    leaves = st.none() | st.booleans() | numbers | text
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(text, inner, max_size=3), max_leaves=8
    )


def nfc(text):
    return unicodedata.normalize("NFC", text)


numbers = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
values = json_values(st.text().map(nfc), numbers)
# Few and short, and made of the canonical form's own punctuation, so that near misses are common.
tricky_text = st.text("s1:-", max_size=3) | st.sampled_from(["None;", "True;", "s1:s", "1e0", "l0:"])
tricky_values = json_values(tricky_text, st.sampled_from([0, 1, -1, 10, 1.0, 0.1, 10**30, 10**30 + 1]))


def meaning(value):
    if isinstance(value, dict):
        return frozenset((name, meaning(item)) for name, item in value.items())
    if isinstance(value, list):
        return ("list", *map(meaning, value))
    return Fraction(str(value)) if type(value) in (int, float) else (type(value), value)


def respelt(value):
    if isinstance(value, dict):
        return {respelt(name): respelt(item) for name, item in reversed(value.items())}
    if isinstance(value, list):
        return tuple(map(respelt, value))
    if type(value) in (int, float):
        return Decimal(f"{Decimal(str(value)):.400f}")
    return unicodedata.normalize("NFD", value) if isinstance(value, str) else value


@seeded
@given(values)
def test_spelling_does_not_change_a_key(value):
    assert canonical(respelt(value)) == canonical(value)


@seeded
@given(st.lists(tricky_values, min_size=10, max_size=20))
@example([["a:b", "c"], ["a", "b:c"], ["asb"], ["a", "b"], [["a"], "b"], [["a", "b"]], 1, "1", True, [], {}, "", None])
def test_values_share_a_key_only_if_they_mean_the_same(many):
    pairs = {(canonical(value), meaning(value)) for value in many}
    assert len(pairs) == len({form for form, _ in pairs}) == len({meant for _, meant in pairs})


@seeded
@given(st.lists(st.integers() | st.text()), st.randoms())
def test_a_set_has_no_order(items, random):
    assert canonical(dict.fromkeys(random.sample(items, len(items))).keys()) == canonical(set(items))


@seeded
@given(st.datetimes(datetime(1900, 1, 1), datetime(2200, 1, 1), timezones=st.just(UTC)), st.integers(-1439, 1439))
def test_a_moment_is_the_same_in_every_zone(moment, minutes):
    assert canonical(moment.astimezone(timezone(timedelta(minutes=minutes)))) == canonical(moment)
    assert canonical(moment + timedelta(microseconds=1)) != canonical(moment)


def test_no_part_of_an_effect_key_can_pass_for_another():
    texts = ["", "-", "s", "s0:", "run"]
    parts = [
        (a, b, c, d, e)
        for a in [None, *texts]
        for b in ("run", "thread")
        for c in [None, *texts]
        for d in texts
        for e in texts
    ]
    assert len({forms.key(forms.scope(*each[:4]), each[4]) for each in parts}) == len(parts)


class Freeze(BaseModel):
    kind: Literal["freeze"] = "freeze"
    card: str


class Unfreeze(BaseModel):
    kind: Literal["unfreeze"] = "unfreeze"
    card: str


@dataclass
class Lock:
    card: str
    kind: Literal["lock"] = "lock"


@dataclass
class Unlock:
    card: str
    kind: "Literal['unlock']" = "unlock"


def test_members_of_a_union_that_differ_only_in_their_tag_are_different_effects(journal):
    done, kinds = [], ["freeze", "unfreeze", "lock", "unlock"]

    @tool(idempotency="args")
    def change(action: Freeze | Unfreeze | Lock | Unlock) -> None:
        done.append(action.kind)

    run(journal, [change], [call("change", action={"kind": kind, "card": "1"}) for kind in kinds * 2])
    assert done == kinds
    assert canonical(Freeze(card="1")) == canonical(Freeze(kind="freeze", card="1"))


# Journals and providers hold keys like these. If one changes, an effect that is done would happen again.


@pytest.mark.parametrize(
    ("options", "where", "key"),
    [
        (BY_ORDER, {}, "e96de422dcc3ad8b418a6926c4b9b267626891e29cc96e0b-0"),
        (BY_ORDER, {"tenant": "acme"}, "5e6f203e859b5c6cedd3b7f62d482ee638c92bb51d59468b-0"),
        ({"idempotency": "args"}, {}, "90c1e15fa7599c379e84b86d758ac3625bd8f6f119f6e44e-0"),
        ({}, {"thread_id": "chat"}, "3d089f01953425c90a11069e5833af2489f4f902edad2550-0"),
    ],
)
def test_provider_keys_never_change(journal, options, where, key):
    gateway = Gateway()
    run(journal, [gateway.refund_tool(**options)], REFUND, **where)
    assert gateway.keys == [key]


@pytest.mark.parametrize(
    ("value", "form"),
    [
        ({"b": [None, True], "a": Decimal("-49.90")}, "o32:s1:an7:-499e-1s1:bl10:None;True;"),
        ({"e\u0301", 0}, "l8:n1:0s1:\u00e9"),
        (b"\x00\xff", "s2:\x00\xff"),
        (date(2030, 1, 2), "s10:2030-01-02"),
        (datetime(2030, 1, 2, 3), "s19:2030-01-02T03:00:00"),
        (datetime(2030, 1, 2, 3, tzinfo=timezone(timedelta(hours=1))), "s25:2030-01-02T02:00:00+00:00"),
        (timedelta(days=1, seconds=5), "s6:P1DT5S"),
        (UUID(int=1), "s36:00000000-0000-0000-0000-000000000001"),
        (Freeze(card="1"), "o45:s4:cards1:1s4:kinds6:freezes6:\0classs6:Freeze"),
    ],
)
def test_canonical_forms_never_change(value, form):
    assert canonical(value) == form


def test_marks_never_change():
    form = forms.loose({"Order": " ORD\u20137 ", "lines": [{"n": "1,000.0"}, True], "note": ""})
    assert form == "o49:k5:linesl21:o10:k1:nn3:1e3s4:truek5:orders5:ord-7"
    assert forms.mark(forms.scope("acme", "thread", "chat", "refund"), form) == 189597590138878051


# Round trips

run_numbers = count()
storable_text = st.text(st.characters(codec="utf-8", exclude_characters="\0"))


@settings(seeded, max_examples=60)
@given(
    storable_text.filter(str.strip),
    values,
    values.filter(lambda value: not isinstance(value, str)) | storable_text,
    storable_text.filter(str.strip),
)
def test_journal_gives_back_what_it_was_given(journal, prompt, argument, returned, answer):
    received, run_id = [], f"run-{next(run_numbers)}"

    @tool(needs_approval=True)
    def act(value: Any) -> Any:
        received.append(value)
        return returned

    model = Listener([ToolCall("act", json.dumps({"value": argument})), answer])
    keywords = {"run_id": run_id, "prompt": prompt, "metadata": {"value": argument}, "model": model}
    question = asked(journal, [act], **keywords)
    journal.resolve(question.id, "approve")
    first = run(journal, [act], **keywords)

    assert run(journal, [act], **keywords) == first
    *said, result, _ = first.messages
    sent = result if result["content"].strip() else result | {"content": "[No output.]"}
    assert [*said, sent] == model.requests[-1].messages
    assert (first.messages[0]["content"], first.output) == (prompt, answer)
    assert meaning(first.calls[0].result) == meaning(returned)
    [value] = received
    for stored in (question.args, first.calls[0].args, journal.run(run_id).metadata, {"value": value}):
        assert meaning(stored) == meaning({"value": argument})


@settings(seeded, max_examples=40)
@given(st.text(st.characters() | st.sampled_from("\0\ud800\udfff")) | st.binary() | st.floats() | st.decimals())
def test_any_result_is_recorded_once_and_replays_the_same(journal, returned):
    effects, run_id = [], f"run-{next(run_numbers)}"

    def act() -> Any:
        effects.append(run_id)
        return returned

    first, again = (run(journal, [act], call("act"), run_id=run_id) for _ in range(2))
    assert (first, first.calls[0].category, effects) == (again, "ok", [run_id])
