"""The ASGI app, with its routes and the checks that every request passes through."""

from collections.abc import Callable
from pathlib import Path
from urllib.parse import parse_qsl

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Message, Receive, Scope, Send

from durable_agent import DecisionError, InvalidInputError, Journal, JournalError, RunNotFoundError
from durable_agent.checks import require
from durable_agent.inspector import answers, pages, questions, several
from durable_agent.inspector.access import HEADERS, Authorize, check_origin, identify
from durable_agent.inspector.visit import Visit, render

_MAX_FORM_BYTES = 1_000_000
_TITLES = {400: "That cannot be used", 403: "Not allowed", 404: "Not found", 503: "The journal is unavailable"}


class Inspector:
    """An ASGI app for reading a journal's runs and answering its questions. Mount it in a service, under any path.

    Args:
        journal: An open `Journal`. The inspector does not close it.
        authorize: A function `fn(request)`, sync or async, that is called with the Starlette `Request` for every page
            and form. It returns a `User`, or None to refuse the request with 403.
        read_only: True to refuse every change, whoever the user is.
    """

    def __init__(self, journal: Journal, *, authorize: Authorize, read_only: bool = False) -> None:
        require(isinstance(journal, Journal), "journal", 'an open Journal, such as Journal("runs.db")', type(journal))
        require(callable(authorize), "authorize", "a function of the request that returns a User or None", authorize)
        self._journal, self._authorize, self._read_only = journal, authorize, read_only
        routes = [
            *(self._route(*route) for route in [*questions.ROUTES, *answers.ROUTES, *several.ROUTES, *pages.ROUTES]),
            Mount("/static", StaticFiles(directory=Path(__file__).parent / "static")),
        ]
        self._app = Starlette(routes=routes, exception_handlers={HTTPException: _refusal})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        await self._app(scope, receive, send_guarded)

    def _route(self, method: str, path: str, page: Callable[[Visit], Response]) -> Route:
        """Wrap a page function with the access checks, and turn its errors into HTTP statuses."""

        async def endpoint(request: Request) -> Response:
            user = await identify(self._authorize, request)
            can_answer = not (self._read_only or user.read_only)
            form = {}
            if method == "POST":
                check_origin(request)
                if not can_answer:
                    raise HTTPException(403, "The inspector is read-only for you, so nothing was recorded.")
                form = await _form(request)
            try:
                return await run_in_threadpool(page, Visit(request, self._journal, user, can_answer, form))
            except (RunNotFoundError, DecisionError) as error:
                raise HTTPException(404, str(error)) from error
            except InvalidInputError as error:
                raise HTTPException(400, str(error)) from error
            except JournalError as error:
                # The error's message says where the journal is, which a tenant's user must not learn.
                raise HTTPException(503, str(error) if user.tenant is ... else "Try again in a moment.") from error

        return Route(path, endpoint, methods=[method])


async def _form(request: Request) -> dict[str, str]:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_FORM_BYTES:
            raise HTTPException(413, "What you sent is over 1 MB, so nothing was recorded. Go back and shorten it.")
    return {name: value.replace("\r\n", "\n").strip() for name, value in parse_qsl(body.decode(errors="replace"))}


def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    title = _TITLES.get(error.status_code, "Refused")
    response = render(request, "error.html", error.status_code, title=title, detail=error.detail)
    response.headers.update(error.headers or {})
    return response
