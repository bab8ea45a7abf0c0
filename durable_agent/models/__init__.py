"""Asking a language model for a reply. In this package, "provider" means a model provider.

The engine knows only the small protocol in `protocol.py`, so start there. The rest implements it:

    fallback.py, named.py   What `model=` accepts, and falling back from one model to the next.
    attempts.py, faults.py  The retry loop of all built-in models, and which failures it retries.
    remote.py               The base of the two models on the OpenAI SDK, in `chat.py` and `responses.py`.
    adapter.py              The adapter for models of Pydantic AI, with its parts in `pydantic_ai/`.

A reply's *native* is the provider's own data that must go back with it in later requests, such as reasoning. It is
tagged with an *origin*, which names the address and API that it came from, and is sent nowhere else.
"""
