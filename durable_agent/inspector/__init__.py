"""A web app on a journal, which shows what waits for a person, what each run did, and how each tool behaves.

Mount an `Inspector` in a service, or run `durable-agent inspect`, which `local.py` serves. To read the code, start with
`app.py` and `visit.py`. A page is a function from a `Visit` to a response, and is listed in its module's `ROUTES`.

The modules with pages:
    questions  the inbox of open questions
    answers    one question, and its answer
    several    answering many questions at once
    pages      one run, entry or thread
    lists      the lists of runs, calls and tools
    controls   sending a message, delivering a result, cancelling and forking
"""

try:
    import jinja2  # noqa: F401
    import starlette  # noqa: F401
except ImportError as error:
    raise ImportError("The inspector needs Starlette and Jinja: pip install 'durable-agent[inspector]'") from error

from durable_agent.inspector.access import User
from durable_agent.inspector.app import Inspector

__all__ = ["Inspector", "User"]
