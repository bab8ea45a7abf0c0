"""The one path that every call takes, whatever drives its run. Start with `call.py`."""
