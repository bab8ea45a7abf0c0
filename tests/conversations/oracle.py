"""The judge of a conversation. It imports nothing from the engine.

It knows what the customer wanted with each call, since the model's wording was made from that wish. It also knows what
the provider did, and what the operator was shown and answered. From these it finds five kinds of fault:

    doubled    A wish was carried out twice, or beside the one that replaced it, and no person was asked.
    lost       A call was answered "done" though its wish was not carried out, or it was dropped for no reason.
    unwanted   A call ran without a person's consent, or with other values than the person was shown.
    leaked     A customer was shown the arguments or the result of another thread's call.
    needless   A person was asked with no cause, or was asked again about what they had settled.

The engine cannot read minds, so not every repeat can be caught: a model that has seen its payment finish, and asks for
it again in other words, is trusted. `_is_promised` lists the repeats that must be caught.
"""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

NOT_HAPPENED = ("not-run", "permanent", "transient", "malformed", "unknown-tool")


class Fault(AssertionError):
    """Its message begins with its kind."""


@dataclass(eq=False)
class Call:
    run: str
    thread: str
    wish: tuple
    sent: dict
    saw_open: list
    """The calls of the thread's earlier runs that had no outcome when the model wrote this one."""
    could_not_see: list
    """The calls that the thread's later runs had made by then."""
    seq: int | None = None
    category: str | None = None
    received: tuple | None = None
    """The values of its last attempt."""
    function: str | None = None
    """The name that the tool's function had then."""
    straddles_a_deploy: bool = False
    """Its attempts differed in those two, so no later call is certainly the same as this one."""
    bound_to: tuple | None = None
    """The payment that a person approved, or else that its first attempt asked for."""
    answers: list = field(default_factory=list)
    is_approved_as_repeat: bool = False
    was_refused: bool = False
    approved_beside: list = field(default_factory=list)
    """The calls that a person let run, after being told that they may repeat this one."""
    was_shown: bool = False
    """One of those questions named this call, so an unrelated call need not ask about it again."""
    is_settled: bool = False
    """That question was about a rewording of this call, so no call need ask about it again."""

    def __repr__(self):
        return f"call {self.seq} of {self.run} {self.sent}"


class Effect(NamedTuple):
    receipt: str
    payment: tuple
    call: Call
    key: str


class Asked(NamedTuple):
    """An open question about whether a call may run, as its reader understands it."""

    call: Call
    named: list
    """The earlier calls that it names."""
    unnamed: list
    """Those that it may stand for, if it says that there are more."""
    payment: tuple


@dataclass
class Oracle:
    options: dict = field(default_factory=dict)
    """Those of the tool's options that say which calls are the same."""
    now: datetime = datetime(2030, 1, 1, tzinfo=UTC)
    calls: list = field(default_factory=list)
    effects: list = field(default_factory=list)
    asked: dict = field(default_factory=dict)
    readers: dict = field(default_factory=dict)
    """For each receipt, the first thread that was shown it."""
    faults: list = field(default_factory=list)

    def expect(self, holds, fault):
        """The engine would take an exception in a tool for the tool's own failure, so faults are raised later."""
        if not holds:
            self.faults.append(fault)

    def call_at(self, run, seq):
        return next(call for call in self.calls if (call.run, call.seq) == (run, seq))

    def receipt_for(self, key):
        return next((effect.receipt for effect in self.effects if effect.key == key), None)

    # What the provider sees

    def attempted(self, call, desk, values, deploy):
        payment = values.payment(desk)
        is_asked = any(asked.call is call for asked in self.asked.values())
        self.expect(not is_asked, f"unwanted: {call} ran while its question was open")
        self.expect(not {"deny", "skip", "abandon"} & {*call.answers}, f"unwanted: {call} ran after {call.answers}")
        self.expect(call.bound_to or not deploy.needs_approval, f"unwanted: {call} ran without approval")
        # A call that nobody has seen or attempted gets the defaults of the code that runs it.
        wanted = call.bound_to or call.wish._replace(currency=deploy.values_of(call.sent).currency)
        self.expect(payment == wanted, f"unwanted: {call} paid {payment} instead of {wanted}")
        call.straddles_a_deploy |= bool(call.received) and (call.received, call.function) != (values, deploy.function)
        call.received, call.function, call.bound_to = values, deploy.function, payment

    def post(self, call, key, *, honours_key):
        if honours_key and (known := self.receipt_for(key)):
            return known
        for effect in self.effects:
            self.expect(not self._doubles(effect, call), f"doubled: {call} ran after {effect.call}")
        self.effects.append(Effect(f"receipt-{len(self.effects)}.", call.bound_to, call, key))
        return self.effects[-1].receipt

    def _doubles(self, effect, call):
        other = effect.call
        if other is call:
            return True
        if not self._share_a_window(other, call) or effect.payment[:2] != call.bound_to[:2]:
            return False
        if self._is_same(other, call.received, call.function) and not call.straddles_a_deploy:
            return not (call.is_approved_as_repeat or other in call.approved_beside)
        if any(call in earlier.approved_beside and self._is_about(earlier, call) for earlier in self.calls):
            return False  # A person knew that it may repeat a payment like this, and wanted it.
        if effect.payment == call.bound_to:
            # A person who lets a call run beside a similar one has ended the questions about that one.
            is_waived = any(self._is_about(x, e) for e in (other, call) for x in e.approved_beside)
            return not is_waived and self._is_promised(other, call)
        # A customer who writes again about an order, while the first payment is open, wants one of the two.
        was_asked = other.approved_beside or call.approved_beside
        return not (was_asked or self._is_keyed) and (other in call.saw_open or call in other.saw_open)

    def _is_promised(self, other, call):
        """Whether the manual promises a question when `call` asks, in other values, for the payment of `other`."""
        if self._is_keyed or other.sent == call.sent or self._is_same(other, call.received, other.function):
            return True
        if self.options and other.received.reason == call.received.reason:
            return True
        is_unseen = any(one in (*two.saw_open, *two.could_not_see) for one, two in ((other, call), (call, other)))
        return is_unseen or (other.thread == call.thread and "abandon" in other.answers)

    # What the model is told

    def ended(self, call, category, content, deploy):
        call.category, values = category, deploy.values_of(call.sent)
        if any(asked.call is call for asked in self.asked.values()):
            # Only a duplicate may end with its question unanswered, since there is nothing left to decide.
            has_original = any(other.received and self._is_about(other, call) for other in self.calls)
            self.expect("idempotency_window" in self.options and has_original, f"lost: the question about {call}")
        for receipt in re.findall(r"receipt-\d+\.", content):
            self.expect(self.readers.setdefault(receipt, call.thread) == call.thread, f"leaked: {content} to {call}")
        own = [effect for effect in self.effects if effect.call is call]
        near = [effect for effect in self.effects if self._share_a_window(effect.call, call)]
        if "arguments that ran" in content:
            self.expect(any(effect.call.thread == call.thread for effect in near), f"leaked: {content} to {call}")
        if category == "ok":
            meant = (call.wish, call.bound_to, values.payment(call.wish.desk))
            self.expect(any(effect.payment in meant for effect in near), f"lost: {call} was told {content!r}")
        else:
            self.expect(not own or category == "unknown", f"lost: {call} has happened, but was told {content!r}")
            self.expect(self._may_end_so(call, values, near, deploy), f"lost: {call} ended with {content!r}")

    def _may_end_so(self, call, values, near, deploy):
        # An answer about a doubt also ends the calls that wait for the same effect.
        shared = {answer for other in self.calls if self._is_about(other, call) for answer in other.answers}
        if call.category == "unknown":
            return "abandon" in shared
        if call.category == "not-run":
            taken = [effect.call for effect in near if effect.payment[:2] == call.wish[:2]]
            key_is_taken = self._is_keyed and any(by.received != values or by.straddles_a_deploy for by in taken)
            return "deny" in call.answers or "skip" in shared or key_is_taken
        if call.category in ("malformed", "unknown-tool"):
            return deploy.breakage and not call.answers
        return call.was_refused

    # What the operator is asked

    def questioned(self, question, deploy):
        call, detail = self.call_at(question.run_id, question.seq), question.detail
        values = deploy.values_of(call.sent)
        shown = re.search(r"runs with the defaults .*currency='(\w+)'", detail)
        self.expect(shown or "currency" in call.sent, f"unwanted: the question about {call} hides its currency")
        payment = values._replace(currency=shown[1] if shown else values.currency).payment(call.wish.desk)
        named = [self.call_at(run, int(seq)) for seq, run in re.findall(r"call (\d+) of run '(.+?)'", detail)]
        if question.reason == "approval":
            is_due = deploy.needs_approval and "approve" not in call.answers
            self.expect(is_due or payment != (call.bound_to or call.wish), f"needless: {call}: {detail}")
        else:
            has_cause = named and all(self._gives_cause(earlier, call, values, deploy) for earlier in named)
            self.expect(has_cause, f"needless: {call}: {detail}")
        unnamed = [other for other in self.calls if other not in (call, *named)] if "more such" in detail else []
        self.asked[question.id] = Asked(call, named, unnamed, payment)

    def _gives_cause(self, earlier, call, values, deploy):
        if earlier.category in NOT_HAPPENED or not self._share_a_window(earlier, call):
            return False
        if earlier.category == "ok" and earlier.received and earlier.wish.desk == call.wish.desk:
            reuses = "idempotency_window" in self.options or (self.options and earlier.run == call.run)
            if reuses and self._is_same(earlier, values, deploy.function):
                return False
            is_spelled_alike = (earlier.received.order, earlier.received.reason) == (values.order, values.reason)
            if not reuses and is_spelled_alike and self._is_about(earlier, call):
                return True  # To do the very same again always takes a person.
        if earlier.is_settled:
            return False
        if self._is_about(earlier, call):
            return True
        return earlier in call.saw_open and not self._is_keyed and not earlier.was_shown

    def answered(self, question, decision):
        call = self.call_at(question.run_id, question.seq)
        call.answers.append(decision)
        if (asked := self.asked.pop(question.id, None)) and decision == "approve":
            call.bound_to = asked.payment
            call.is_approved_as_repeat |= question.reason == "repeat"
            for earlier in (*asked.named, *asked.unnamed):
                earlier.approved_beside.append(call)
            for earlier in asked.named:
                earlier.was_shown = True
                currencies = {each.sent.get("currency") for each in (earlier, call)}
                earlier.is_settled |= self._is_about(earlier, call) and len(currencies) == 1

    # How two calls relate

    @property
    def _is_keyed(self):
        return "idempotency_key" in self.options

    def _share_a_window(self, one, other):
        return one.thread == other.thread or self.options.get("idempotency_window") == "cross-run"

    def _is_same(self, earlier, values, function):
        """Of two calls at one desk."""
        if earlier.straddles_a_deploy:
            return False
        then = earlier.received
        return earlier.function == function and (then.order == values.order if self._is_keyed else then == values)

    def _is_about(self, one, other):
        """Whether a person could take the two for one payment."""
        return one.wish.order == other.wish.order and (self._is_keyed or one.wish.amount == other.wish.amount)
