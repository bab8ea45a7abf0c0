"""The judge of runs that people steer. It imports nothing from the engine.

It knows what users sent, what each root's model read, what the operator approved, and what the provider did.

    unheeded   An effect started although a message had come first, or a question outlived a message.
    misread    A message was refused, skipped, repeated or read out of order, or a run completed without reading it.
    unwanted   A call ran without approval, or with other arguments than were approved.
    doubled    A payment was made again, or beside the one that a person put in its place, and nobody was asked.
    lost       An outcome is untrue, or a model was not told of a payment, an edit or an answer.
    stuck      A run is paused, and nothing will continue it.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple


class Fault(AssertionError):
    """Its message begins with its kind."""


class Effect(NamedTuple):
    receipt: str
    payment: tuple
    call: tuple
    key: str


def root_of(run_id):
    return run_id.partition("~")[0]


@dataclass
class Oracle:
    """A call is named by its run and its position."""

    identity: str = "no option"
    settled_by: str = "person"
    now: datetime = datetime(2030, 1, 1, tzinfo=UTC)
    sent: dict = field(default_factory=partial(defaultdict, list))
    """The messages that each root has accepted."""
    read: Counter = field(default_factory=Counter)
    """How many of them its model has read."""
    overtaken: set = field(default_factory=set)
    """The calls that were made before a message, and so may start nothing even after it has been read."""
    head_starts: set = field(default_factory=set)
    """The keys whose intent was committed before a message, and whose attempt has yet to reach the provider."""
    doubts: set = field(default_factory=set)
    """The keys of the attempts whose outcome the engine cannot know."""
    approved: dict = field(default_factory=dict)
    proposed: dict = field(default_factory=dict)
    """The arguments of each call as its first question showed them."""
    repeats: Counter = field(default_factory=Counter)
    """How often a person has approved each payment after being told that it may be a repeat."""
    warned: set = field(default_factory=set)
    """The calls that were approved after such a warning, in whatever version."""
    answers: dict = field(default_factory=dict)
    effects: list = field(default_factory=list)
    undone: Counter = field(default_factory=Counter)
    has_failed_step: bool = False
    unreported: set = field(default_factory=set)
    """The receipts that the tool did not return, so that no model need hear of them."""
    cancelled: set = field(default_factory=set)
    faults: list = field(default_factory=list)

    def expect(self, holds, fault):
        """The engine would take an exception in a tool for the tool's own failure, so faults are raised later."""
        if not holds:
            self.faults.append(fault)

    def payment(self, args):
        """What counts as the same payment. Only a tool that declares its identity is promised to catch a respelling."""
        order = args["order"] if self.identity == "no option" else args["order"].strip().upper()
        return order, None if self.identity == "key" else args["amount"]

    def receipt_for(self, key):
        return next((effect.receipt for effect in self.effects if effect.key == key), None)

    def has_unread(self, root):
        return self.read[root] < len(self.sent[root])

    # What users send, and models read

    def accepted(self, root, text, calls, in_flight):
        self.sent[root].append(text)
        self.overtaken |= calls
        self.head_starts |= in_flight

    def model_read(self, root, texts):
        is_right = texts == self.sent[root][: len(texts)] and len(texts) >= self.read[root]
        self.expect(is_right, f"misread: {root} read {texts} of {self.sent[root]}")
        self.read[root] = len(texts)

    def completed(self, root, texts, told):
        """`texts` are the messages in its result, and `told` is all that its model has heard from tools."""
        self.expect(texts == self.sent[root], f"misread: {root} completed with {texts} of {self.sent[root]}")
        self.expect(not self.has_unread(root), f"misread: {root} completed without reading {self.sent[root][-1:]}")
        for effect in self.effects:
            is_owed = root_of(effect.call[0]) == root and effect.receipt not in self.unreported
            is_owed &= not self.undone[effect.payment]
            self.expect(not is_owed or effect.receipt in told, f"lost: {root} was not told of {effect}: {told}")

    # What the operator says

    def answered(self, question, decision, args, result):
        call = question.run_id, question.seq
        if decision == "approve":
            self.proposed.setdefault(call, question.args)
            self.approved[call] = args = args or question.args
            self.warned |= {call} if question.reason == "repeat" and is_valid(args) else set()
            # A person who changes a repeat into another payment has agreed to repeat neither.
            if question.reason == "repeat" and is_valid(args) and self.payment(args) == self.payment(question.args):
                self.repeats[self.payment(args)] += 1
        elif decision == "deny":
            self.approved[call] = None
        elif decision == "answer":
            self.answers[call] = result
        else:
            self.doubts.discard(question.idempotency_key)
            if decision == "abandon":
                self.unreported.add(self.receipt_for(question.idempotency_key))

    # What the provider sees

    def attempted(self, caller, call, args, key, needs_approval):
        """`caller` is the root that makes the attempt. It may be sending the call of another run again."""
        is_late = self.has_unread(caller) or call in self.overtaken
        is_resend = self.settled_by == "resend" and key in self.doubts
        self.expect(not is_late or is_resend or key in self.head_starts, f"unheeded: {call} started after a message")
        self.head_starts.discard(key)
        wanted = self.approved.get(call, None if needs_approval else args)
        self.expect(args == wanted, f"unwanted: {call} ran with {args}, and {wanted} was approved")

    def post(self, call, args, key):
        if self.settled_by == "resend" and (known := self.receipt_for(key)):
            return known
        payment = self.payment(args)
        if not self._is_deliberate(call, payment):
            times = sum(effect.payment == payment for effect in self.effects)
            self.expect(times <= self.repeats[payment] + self.undone[payment], f"doubled: {call} paid {args} again")
            for effect in self.effects:
                self.expect(
                    not self._doubles_a_version(call, payment, effect), f"doubled: {call} {args} after {effect}"
                )
        self.effects.append(Effect(f"receipt-{len(self.effects)}.", payment, call, key))
        return self.effects[-1].receipt

    def _is_deliberate(self, call, payment):
        """A workflow that is a step of another is trusted to mean each step, unless the tool says otherwise."""
        calls = [
            call,
            *(effect.call for effect in self.effects if payment in self._versions(effect.call, effect.payment)),
        ]
        return self.identity == "no option" and any(run_id.count("~job") > 1 for run_id, _ in calls)

    def _doubles_a_version(self, call, payment, earlier):
        """Whether two different payments stand for one wish, since a person has changed one of them or both."""
        now, then = self._versions(call, payment), self._versions(earlier.call, earlier.payment)
        # A person who has approved a repeat of either version has ended the questions about that call.
        is_settled = call in self.warned or any(self.repeats[each] or self.undone[each] for each in then)
        return bool(now & then) and payment != earlier.payment and not is_settled

    def _versions(self, call, payment):
        return {payment, self.payment(self.proposed[call])} if call in self.proposed else {payment}

    def taken_back(self, args):
        self.expect(self.has_failed_step, f"unwanted: {args} was undone, though no step has failed")
        self.undone[self.payment(args)] += 1

    # What the journal says in the end

    def ended(self, entry):
        call, told = (entry.run_id, entry.seq), f"{entry.run_id} {entry.seq} {entry.args} ended with {entry.content!r}"
        if call in self.answers:
            self.expect(entry.content.endswith(self.answers[call]), f"lost: the answer is missing: {told}")
        if entry.tool != "pay":
            return
        own = [effect for effect in self.effects if effect.call == call]
        self.expect(len(own) <= 1, f"doubled: {told}")
        self.expect(not own or entry.category in ("ok", "unknown"), f"lost: it has happened, but {told}")
        if entry.category == "ok":
            self.expect(self.payment(entry.args) in (each.payment for each in self.effects), f"lost: {told}")
        if own and call in self.approved:
            proposed = None if self.proposed[call] == self.approved[call] else self.proposed[call]
            self.expect((entry.args, entry.proposed_args) == (self.approved[call], proposed), f"lost: edit of {told}")
            self.expect(("replaced" in entry.content) == bool(proposed), f"lost: the edit is misreported: {told}")


def is_valid(args):
    return isinstance(args.get("amount"), int) and args["amount"] > 0
