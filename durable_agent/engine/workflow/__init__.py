"""Running a workflow: a function whose named steps are ordinary calls. Start with `execution.py`."""
