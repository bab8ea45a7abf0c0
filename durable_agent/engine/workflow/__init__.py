"""Runs a workflow: a function whose named steps are ordinary calls. Start with `execution.py`.

To resume a run, the engine *replays* the function: it calls it again from the top, and each step that the journal has
recorded returns its recorded outcome. An execution has *reached* a step once the function has asked for it. A *branch*
is one of the function's concurrent tasks, as made by `asyncio.gather`.

    execution.py  Runs the function and its steps, and pauses the run once none of them can go on.
    steps.py      Matches each step that the function asks for with its record in the journal.
    preparing.py  Adds to a step what only its workflow knows, before the step runs as a call.
    driver.py     Starts an execution, settles the steps that it leaves open, and records the output.
    blocks.py     Implements `flow.undo_on_failure`.
    waiting.py    Holds the tools behind `flow.sleep` and `flow.wait_for`.
"""
