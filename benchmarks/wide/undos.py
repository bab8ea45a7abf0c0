"""Taking many effects back. Only the undoing is timed, except in a block, where the effects are timed with it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from benchmarks.wide.measuring import Case, Trial, expect
from benchmarks.wide.workload import charge, charging, job, opened
from durable_agent import Flow, PermanentError, RunCancelledError, run_durable_sync, tool, workflow

_refunds: list[int] = []


async def refund(n: int) -> None:
    """Refund an order."""
    _refunds.append(n)


_charge = tool(charge, undo=refund)
_keyed_charge = tool(charge, undo=refund, idempotency_key="n", idempotency_window="cross-run")


@contextmanager
def _refunding(count: int) -> Iterator[None]:
    _refunds.clear()
    yield
    expect(sorted(_refunds), list(range(count)))


def cancelled_run(effect: Any, trial: Trial) -> None:
    keywords = job(trial.size, effect)
    with opened(trial) as journal:
        run_durable_sync(run_id="run", journal=journal, **keywords)
        with _refunding(trial.size), trial.timed(trial.size), suppress(RunCancelledError):
            journal.cancel("run", undo=True)
            run_durable_sync(run_id="run", journal=journal, **keywords)


@workflow
async def _sold_out(flow: Flow[None], steps: int) -> None:
    with suppress(PermanentError):
        async with flow.undo_on_failure("booking"):
            await flow.map("charge", _charge, {n: {"n": n} for n in range(steps)}, concurrency=100)
            raise PermanentError("Sold out.")


@workflow
async def _each_sold_out(flow: Flow[None], steps: int) -> None:
    for n in range(steps):
        with suppress(PermanentError):
            async with flow.undo_on_failure(f"booking-{n}"):
                await flow.call(f"charge-{n}", _charge, n)
                raise PermanentError("Sold out.")


def failed_blocks(booking: Any, trial: Trial) -> None:
    with opened(trial) as journal, charging(range(trial.size)), _refunding(trial.size), trial.timed(trial.size):
        booking.run_sync(run_id="run", journal=journal, args={"steps": trial.size})


CASES = [
    Case(f"undo-{name}", work, (200, 2000), "effects", "effect", memory=True)
    for name, work in [
        ("run", partial(cancelled_run, _charge)),
        ("keys", partial(cancelled_run, _keyed_charge)),
        ("block", partial(failed_blocks, _sold_out)),
        ("blocks", partial(failed_blocks, _each_sold_out)),
    ]
]
