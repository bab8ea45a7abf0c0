"""Replay: tries the current code on a recorded run, and reports whether it would ask for other side effects.

The model is asked again, but no tool runs and nothing is journaled. Each call is answered from the record. Start with
`api.py`.

The modules:
    trial        executes an agent or a workflow against the record
    matching     finds the recorded call that answers a call of the replay
    differences  lists the side effects that were added, dropped or altered
    results      has the public classes `Replay` and `Difference`
    files        writes and reads the recording in an export file
"""
