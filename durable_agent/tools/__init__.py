"""Everything about a single tool: how it is defined, and how its arguments, results and exceptions are read.

Start with `definition.py`, which has the `tool` decorator and its options. The engine decides when a tool runs.

    Writing a tool        definition, context, retry, waits, ask_user
    Schemas               parameters (from a signature), json_schema (from a schema), notes, references, schemas
    Arguments             arguments, spelling, decimals, given, secrecy
    Finding duplicates    identity, reading, defaults, released_keys
    Results and errors    results, plain_data, foreign, unusable, failures
    `transaction=`        databases, transactions, receipts
    `undo=`               undo, undo_pairs, undoable
"""
