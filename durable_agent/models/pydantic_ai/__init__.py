"""The parts of `adapter.py` that import Pydantic AI, and so are loaded only when such a model is first asked.

Start with `link.py`, which makes one request. `history.py` converts messages, `failures.py` converts errors, and
`boto.py` turns off the retries of Bedrock's client.
"""
