"""What a model is sent, and how its reply is read. Start with `asking.py`."""
