"""The check before a deploy: whether new code fits the runs and keys in a journal. `check.py` puts it together."""
