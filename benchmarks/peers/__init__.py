"""This engine beside LangGraph, DBOS and Restate: `make bench`, or `python -m benchmarks.peers --help`.

The work. A step is one scripted model reply, which takes no time, and one side-effecting tool call that returns
1 KB. Every system is given the same model and tool (world.py), and hands the model the whole history.

The systems. This engine has default settings apart from `max_steps`, with an async tool and with a sync one.
LangGraph and DBOS each run at their best and at their default, and Restate at its best; on_langgraph.py, on_dbos.py
and on_restate.py say what those are. Tracing and telemetry are off.

The samples. Each configuration has its own processes, which all warm up with the same runs. A round takes one
sample from each configuration in turn, on a new journal, and each round starts with a different one. A figure is the
median of its rounds. The peers' defaults are slow, and one writes gigabytes, so they get fewer rounds, except in
`resume`; the output gives each count. A lead sets this engine against the best figure of LangGraph and DBOS, and
separately against Restate's. Above 1 this engine is ahead.
Journals and the servers' files are in the temporary directory, so point TMPDIR at the disk that you want measured.

On SQLite (all of these: -w sqlite).

    short      the median of ten runs of 20 steps, one after another
    long       one run of 1,000 steps
    crowd      100 runs of 10 steps at once: tasks for this engine and Restate, threads for LangGraph and DBOS
    processes  the same, shared among four processes on one file, from the first start to the last end
    resume     a process is killed in its model call after 1,000 steps, and a new one resumes a copy of its journal
    size       the journal's files after `long`, once closed
    start      from before the interpreter starts to the end of a run of one step on a new journal, bytecode cached

The clock of `resume` starts once the new process has imported its library and defined its agent: this engine's tool
and `Agent`, LangGraph's compiled graph, or DBOS's decorated functions. It stops when the model is called. So it
includes opening the journal (for DBOS, `DBOS()` and `launch()`), reading and replaying the run, and whatever the
library imports or prepares only on first use. Bytecode is cached, and the journal is in the system's file cache.

Workflows, on SQLite (all of these: -w workflows), for this engine and DBOS at its best. There is no model: a step is
one call that returns 1 KB, and the workflow checks the results that it is given. DBOS has one kind of step, which it
records afterwards. This engine does that for a read, and for a side effect it also syncs an intent first.

    flow-reads     a sequence of 1,000 reads
    flow-effects   a sequence of 1,000 side effects
    flow-map       1,000 side effects, 100 at a time
    flow-resume    as `resume`, after 10,000 side effects; the clock stops when the next one is called

On PostgreSQL (all of these: -w postgres), for this engine and DBOS. They are skipped if it is not installed.

    pg-short, pg-crowd, pg-processes   as `short`, `crowd` and `processes`

The server is started here with its default settings, and each sample gets a new database. Every connection goes
through a proxy that adds 0.5 ms each way (tests/support/delay.py), and the output gives the measured round trip.
The server and the proxy share this machine's cores with the system that is being timed.

Restate takes part in `short` and `crowd` if `restate-server` is on the PATH, or if RESTATE_SERVER is its path. On
Linux it is bin/restate-server in the npm package @restatedev/restate-server-linux-x64. Each sample gets a new server
with two partitions, on loopback with no delay.

On either server, a sample first runs one batch off the clock (one run for `short`, 100 for the others), so that
tables exist, connections are open and statements are prepared.

The check. After each sample, off the clock, every effect must have run exactly once, and every result must be read
back from the journal. The exit status is non-zero only if work was not done; a missed target is just printed.

Durability. Every commit is synced, and that is checked after each sample too. On SQLite the live connection must
report `synchronous=FULL` and the expected journal mode: WAL for all but DBOS's default, which is a rollback journal.
On PostgreSQL it must report `fsync` and `synchronous_commit` on, and no unlogged table. Restate's own counter must
show at least one sync of its log for each reply and each effect, though runs that go at once may share them.

Safety. One charge is asked for, and the charges that reach a ledger file are counted. The tool has no idempotency
key in any system. The peers do not retry unless told to, so the third case turns their retries on. A fork is
`update_state` on an earlier checkpoint in LangGraph, and `fork_workflow` in DBOS. The next turn of a conversation is
another run of the thread, or in DBOS another workflow.

To time only a part, repeat -w and -s. For example: make bench ARGS="-w pg-crowd -s async -s dbos --rounds 1"
"""
