"""This engine, LangGraph and DBOS side by side: `make bench`, or `python -m benchmarks.peers --help`.

The work. A step is one scripted model reply, which takes no time, and one side-effecting tool call that returns
1 KB. Every system is given the same model and tool (world.py), and hands the model the whole history.

The systems. This engine has default settings apart from `max_steps`, with an async tool and with a sync one. Each
peer runs at its best and at its default; on_langgraph.py and on_dbos.py say what those are. Tracing and telemetry
are off.

Durability. Every commit is synced. After each sample the live connection must report `synchronous=FULL` and the
expected journal mode: WAL for all but DBOS's default, which is a rollback journal.

The samples. Each configuration has its own processes, which all warm up with the same runs. A round takes one
sample from each configuration in turn, on a new journal, and each round starts with a different one. A figure is the
median of its rounds. The peers' defaults are slow, and one writes gigabytes, so they get fewer rounds, except in
`resume`; the output gives each count. A ratio sets this engine against the best figure of any peer, and above 1 this
engine leads.
Journals are made in the temporary directory, so point TMPDIR at the disk that you want measured.

    short      the median of ten runs of 20 steps, one after another
    long       one run of 1,000 steps
    crowd      100 runs of 10 steps at once: tasks for this engine, threads for the peers
    processes  the same, shared among four processes on one file, from the first start to the last end
    resume     a process is killed in its model call after 1,000 steps; a warm one is timed from before it opens
               a copy of that journal until the model is called
    size       the journal's files after `long`, once closed
    start      from before the interpreter starts to the end of a run of one step on a new journal, bytecode cached

The check. After each sample, off the clock, every effect must have run exactly once, and every result must be read
back from the journal. The exit status is non-zero only if work was not done; a missed target is just printed.

Safety. One charge is asked for, and the charges that reach a ledger file are counted. The tool has no idempotency
key in any system. The peers do not retry unless told to, so the last case turns their retries on.
"""
