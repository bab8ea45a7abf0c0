"""The `Worker`, which executes runs inside a service and continues them after a crash, an answer or a wait.

Start with `api.py`, which has the public classes, and then read `dispatcher.py`.

The modules:
    dispatcher  finds the runs that are due and executes them
    turns       shares the worker fairly among tenants
    suspects    isolates a run that keeps killing its process
    provisions  supplies a run's deps and retry policy
    paging      calls `on_pause` for new questions
    signals     wakes the callers that wait for a run's result or events
    status      reads whether a run has completed, has failed or needs a person
    reader      reads the journal without blocking the event loop
"""
