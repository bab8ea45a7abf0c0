"""Executes runs: asks the model, calls tools, and records each step in the journal before it goes on.

The engine does not decide whether a call may run. It asks the journal, which applies the rules of `policy.py` and
`actions.py` inside a transaction, and then does what it is told. Start with `ownership.py`, then read `loop.py` and
`calls/`.

    ownership.py   Claims a run, hands it to its driver, and releases it.
    driver.py      The interface of a driver, which decides what calls a run makes.
    loop.py        The driver of an agent.
    direct.py      The driver of a single call.
    workflow/      The driver of a workflow.
    calls/         The path that every call takes.
    model/         What a model is sent, and how its reply is read.
    runtime/       Tasks, threads and cancellation.
    setting.py     What a call needs to know about its run.
    limits.py      The limits that a user sets. `budget.py` enforces them.
    delegation.py  Sub-agents and child workflows.
    steering.py    Messages that a user sends to a run in progress.
    undoing.py     Undoes a run's effects.
    observing.py   Logging and the hooks for telemetry.
"""
