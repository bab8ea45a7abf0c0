"""The check before a deploy, `durable-agent check`: whether new code fits the runs and keys in a journal.

It asks two things: could the code continue each unfinished run (`runs.py`), and would it still recognise a duplicate of
each recorded effect (`keys.py`)? Start with `check.py`, which puts the two together.

The other modules:
    code      lists the new code's tools, and decides which runs belong to it
    reach     finds the tools that a workflow's function refers to
    branches  tells what a replayed workflow is waiting for
    stage     holds the check's shared state, and a session that writes nothing
    report    has the findings, and the values of `--accept`
"""
