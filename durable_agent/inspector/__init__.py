"""A web page on a journal: what waits for a person, what each run did, and how each tool behaves."""

try:
    import jinja2  # noqa: F401
    import starlette  # noqa: F401
except ImportError as error:
    raise ImportError("The inspector needs Starlette and Jinja: pip install 'durable-agent[inspector]'") from error

from durable_agent.inspector.access import User
from durable_agent.inspector.app import Inspector

__all__ = ["Inspector", "User"]
