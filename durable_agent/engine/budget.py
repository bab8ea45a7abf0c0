"""Counts what a run and its sub-agents spend, and keeps it within the run's own limits and those of its ancestors."""

from decimal import Decimal

from durable_agent import transcript
from durable_agent.engine.limits import Limits
from durable_agent.entries import Entry, NoteEntry, ReplyEntry
from durable_agent.errors import LimitExceededError
from durable_agent.journal.transitions.runs import Claim
from durable_agent.models.protocol import Model, ModelRequest, Reply
from durable_agent.models.sizes import CHARS_PER_TOKEN, with_estimate
from durable_agent.records import Usage


class Budget:
    """What one run has spent. `above` is its parent's budget, which is charged for everything too."""

    def __init__(self, run_id: str, limits: Limits, claim: Claim, above: "Budget | None", model: Model | None) -> None:
        self._run_id, self._limits = run_id, limits
        # The ancestors' budgets have already read from the journal what this run spent before.
        self._above = above._line if above else ()
        replies = [entry for entry in claim.entries if entry.kind == "model"]
        self._steps = claim.below.steps + len(replies)
        self._calls = 0 if limits.max_tool_calls is None else _calls_made(claim)
        """The calls made so far. Earlier executions' calls are counted only if this run has a limit on them."""
        self._usage, self._uncounted = claim.below.usage, replies
        self._estimated_tokens = claim.below.estimated_tokens + sum(reply.estimated_tokens for reply in replies)
        is_limited = any(budget._limits.max_tokens for budget in self._line)
        self._estimates = is_limited and getattr(model, "_spends_tokens", True)
        if self._estimates:
            self.add_estimate(_never_estimated(claim))

    @property
    def _line(self) -> tuple["Budget", ...]:
        """This budget and its ancestors. A stored tuple would form a cycle, and live until a garbage collection."""
        return (self, *self._above)

    def usage(self) -> Usage:
        """Return the usage so far. It is summed on demand, since most runs have no limit on it."""
        self._usage += transcript.total_usage(self._uncounted)
        self._uncounted = []
        return self._usage

    def take_step(self) -> None:
        """Count one model reply, or raise `LimitExceededError`.

        This comes before the model is asked, so that sub-agents that run together cannot each take the last step.
        """
        for budget in self._line:
            budget._check_step()
        for budget in self._line:
            budget._steps += 1

    def _check_step(self) -> None:
        limits, estimated = self._limits, self._estimated_tokens
        if limits.max_steps is not None and self._steps >= limits.max_steps:
            raise self._reached("max_steps")
        if limits.max_tokens is not None and self.usage().total_tokens + estimated >= limits.max_tokens:
            note = f", with an estimate of {estimated:,} for tokens that the provider did not count"
            raise self._reached("max_tokens", note if estimated else "")
        if limits.max_cost is not None:
            if (cost := self.usage().cost) is None:
                raise LimitExceededError(
                    f"Run {self._run_id!r} has max_cost={limits.max_cost}, but the price of one of its replies is not "
                    "known. Call again with max_tokens instead."
                )
            if cost >= Decimal(str(limits.max_cost)):
                raise self._reached("max_cost")

    def _reached(self, name: str, note: str = "") -> LimitExceededError:
        limit = f"{name}={getattr(self._limits, name)}{note}"
        return LimitExceededError(f"Run {self._run_id!r} reached {limit}. Call again with a higher limit to continue.")

    def add(self, reply: ReplyEntry) -> None:
        for budget in self._line:
            budget._uncounted.append(reply)

    def counted(self, request: ModelRequest, reply: Reply) -> Reply:
        """Return the reply, with estimated tokens if it reports no usage and a `max_tokens` limit needs them."""
        return with_estimate(request, reply) if self._estimates else reply

    def add_estimate(self, tokens: int) -> None:
        for budget in self._line:
            budget._estimated_tokens += tokens

    def take_calls(self, wanted: int) -> int:
        """Count as many of the wanted calls as the limits allow, and return how many that is."""
        for budget in self._line:
            wanted = budget._allowed_calls(wanted)
        for budget in self._line:
            budget._calls += wanted
        return wanted

    def check_calls(self) -> None:
        """Raise `LimitExceededError` if no further call is allowed."""
        for budget in self._line:
            if not budget._allowed_calls(1):
                raise budget._reached("max_tool_calls")

    def _allowed_calls(self, wanted: int) -> int:
        limit = self._limits.max_tool_calls
        return wanted if limit is None else max(min(wanted, limit - self._calls), 0)


def _calls_made(claim: Claim) -> int:
    begun = (entry for entry in claim.entries if entry.kind == "tool" and entry.is_begun)
    return claim.below.calls + sum(not call.is_engines for call in begun)


def _never_estimated(claim: Claim) -> int:
    """Estimate the tokens of the replies that reported no usage while the run had no `max_tokens`."""
    history, chars = sum(map(_chars_of, claim.earlier)), 0
    for entry in claim.entries:
        history += _chars_of(entry)
        if entry.kind == "model" and not entry.usage.total_tokens and entry.seq > claim.forked_at:
            chars += 0 if entry.estimated_tokens else history
    return int(chars / CHARS_PER_TOKEN)


def _chars_of(entry: Entry) -> int:
    if isinstance(entry, NoteEntry):
        return 0
    return len(entry.content or "") + (len(entry.args) if entry.kind == "tool" else 0)
