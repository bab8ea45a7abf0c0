"""The one path that every call takes, whether a model, a workflow or the program asked for it. Start with `call.py`.

The engine first makes a *plan*: what the deployed tool says about the call. The journal combines the plan with what it
has recorded, and commits a *ruling*: the next action, such as to attempt the call or to ask a person. The engine
carries that out and asks for the next ruling, until the call has an outcome or is *stuck* waiting for an answer.

    call.py         Carries out rulings, one after another.
    planning.py     Makes the plan.
    attempt.py      Runs the tool once, and records how that ended.
    batches.py      Orders the calls of one model reply, and pauses the run.
    receipts.py     Does the extra work for a tool with `transaction=`.
    quick_reads.py  Saves a commit on a workflow's quick reads.
    imported.py     Finds the calls in a `history=` that was recorded elsewhere.
"""
