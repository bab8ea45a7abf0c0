"""The `Visit` that each page function receives, and the rendering of templates."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal
from urllib.parse import quote, urlencode

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from durable_agent import InvalidInputError, Journal, commands, wording
from durable_agent.inspector import display
from durable_agent.inspector.access import User
from durable_agent.inspector.cards import Cards
from durable_agent.records import DECISIONS, is_completion

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("durable_agent.inspector"),
    autoescape=True,
    finalize=display.harmless,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.filters.update(display.FILTERS)
_templates.globals.update(
    asks=wording.asks,
    is_completion=is_completion,
    MESSAGE_CHANGES_NOTHING=wording.MESSAGE_CHANGES_NOTHING,
    DECISIONS=DECISIONS,
    CALL_AGAIN=commands.CALL_AGAIN,
)


@dataclass(frozen=True)
class Visit:
    """One request from a user who has been let in."""

    request: Request
    journal: Journal
    user: User
    can_answer: bool
    """True if the user may make changes of any kind, since neither they nor the inspector is read-only."""
    form: dict[str, str]
    """The fields of a POST request. It is empty for a GET."""

    def text(self, name: str) -> str | None:
        """Return a query parameter, or None if it is missing or empty."""
        return self.request.query_params.get(name) or None

    def id(self) -> str:
        """Return the query parameter `id`, or raise `InvalidInputError` if it is missing."""
        if not (value := self.text("id")):
            raise InvalidInputError("The address lacks its id. Check that all of it was copied.")
        return value

    def number(self, name: str) -> int | None:
        """Return a query parameter as a whole number, or None if it is missing."""
        value = self.text(name)
        if value and not (value.isdecimal() and len(value) < 19):
            raise InvalidInputError(f"In the address, {name} must be a whole number.")
        return int(value) if value else None

    @cached_property
    def cards(self) -> Cards:
        return Cards(self.journal, self.user.tenant)

    def page(self, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
        """Render a template with these values."""
        return render(self.request, template, status, visit=self, **values)


# Each route is a method, a path and the function that serves it. The app refuses a POST from another origin or from
# a read-only user. Ids travel in the query, where no browser or proxy takes `/` or `..` for part of a path.
Routes = list[tuple[Literal["GET", "POST"], str, Callable[[Visit], Response]]]


def link(request: Request, path: str, /, **query: object) -> str:
    """Return the address of a page, under whatever prefix the app is mounted."""
    given = urlencode({name: value for name, value in query.items() if value is not None})
    return quote(request.scope.get("root_path", "").rstrip("/")) + path + (f"?{given}" if given else "")


def render(request: Request, template: str, status: int, /, visit: Visit | None = None, **values: Any) -> HTMLResponse:
    return HTMLResponse(
        _templates.get_template(template).render(values, visit=visit, link=partial(link, request)), status
    )
