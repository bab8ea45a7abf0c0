"""The HTTP side. Every route learns its tenant from the caller's token, and passes it to the worker."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from fastapi import Cookie, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import FileResponse, JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from gateway import Gateway
from pydantic import BaseModel, Field
from sse_starlette import EventSourceResponse

import durable_agent
from durable_agent import Question, RunInfo, RunNotFoundError, RunPausedError, Worker
from durable_agent.events import RunFailed
from durable_agent.records import Decision
from service.accounts import Account, issue_tokens
from service.support import ORDERS, Shop, agent

log = logging.getLogger(__name__)

DATA = Path(os.environ.get("SERVICE_DATA", ".service"))
DATA.mkdir(mode=0o700, parents=True, exist_ok=True)
TOKENS = issue_tokens(DATA / "secret")


def shop_of(run: RunInfo) -> Shop:
    """Built from the journal's record alone, because the request is long gone when a run is resumed."""
    assert run.tenant and run.thread_id
    return Shop(ORDERS[run.tenant, run.thread_id], Gateway(DATA / f"ledger-{run.tenant}.db"))


def page_supervisor(paused: RunPausedError) -> None:
    for question in paused.pending:
        log.info("A supervisor of %r is needed for question %d", question.tenant, question.id)


worker = Worker(DATA / "runs.db", [agent], deps=shop_of, on_pause=page_supervisor, stream=True)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with worker:
        yield


app = FastAPI(lifespan=lifespan, openapi_url=None)
STATUS: dict[type[Exception], int] = {
    RunNotFoundError: 404,
    durable_agent.RunConflictError: 409,
    durable_agent.RunCancelledError: 409,
    durable_agent.DecisionError: 409,
    durable_agent.InvalidInputError: 422,
}


async def refuse(request: Request, error: Exception) -> JSONResponse:
    status = next(status for kind, status in STATUS.items() if isinstance(error, kind))
    # One wording, so that somebody else's run looks like one that does not exist.
    return JSONResponse({"detail": "There is no such run." if status == 404 else str(error)}, status)


for kind in STATUS:
    app.add_exception_handler(kind, refuse)


async def caller(
    request: Request,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))],
    token: Annotated[str, Cookie()] = "",
) -> Account:
    # EventSource cannot send a header, so reads take a cookie too. Writes do not: another site could forge them.
    account = TOKENS.get(bearer.credentials if bearer else token if request.method == "GET" else "")
    if not account:
        raise HTTPException(401, "Open one of the links that the service printed.", {"WWW-Authenticate": "Bearer"})
    return account


Caller = Annotated[Account, Depends(caller)]


def require_role(account: Account, role: str) -> None:
    if account.role != role:
        raise HTTPException(403, f"Only a {role} may do this.")


class Message(BaseModel, extra="forbid", str_strip_whitespace=True):
    id: str = Field(pattern=r"^[A-Za-z0-9-]{1,64}$")
    """The client's own name for the message. Sending it again starts nothing new."""
    text: str = Field(min_length=1, max_length=4000)


class Answer(BaseModel, extra="forbid"):
    decision: Decision


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("chat.html"))


@app.get("/me")
async def me(account: Caller) -> Account:
    return account


@app.post("/runs", status_code=202)
async def send(message: Message, account: Caller) -> dict[str, str]:
    require_role(account, "customer")
    # Run ids are journal-wide. With the prefix, nobody can take or probe another's.
    run_id = f"{account.tenant}.{account.name}.{message.id}"
    await worker.start(agent, run_id=run_id, prompt=message.text, thread_id=account.name, tenant=account.tenant)
    return {"run_id": run_id}


@app.get("/runs")
def conversation(account: Caller) -> list[dict[str, str | None]]:
    """The customer's latest messages. Not async, since the journal's own methods block."""
    journal, tenant = worker.journal, account.tenant
    return [
        {"run_id": run.run_id, "text": prompt.content}
        for run in reversed(journal.runs(thread_id=account.name, tenant=tenant, limit=20))
        for prompt in journal.timeline(run.run_id, tenant=tenant)[:1]
    ]


@app.get("/runs/{run_id}/events")
async def follow(
    run_id: str, account: Caller, last_event_id: Annotated[int, Header(ge=0, lt=2**31)] = 0
) -> EventSourceResponse:
    # Checked here, because inside the stream it is too late for a status code.
    run = await asyncio.to_thread(worker.journal.run, run_id, tenant=account.tenant)
    if account.role == "customer" and run.thread_id != account.name:
        raise RunNotFoundError

    async def events() -> AsyncIterator[dict[str, str]]:
        async with aclosing(worker.events(run_id, after=last_event_id, tenant=account.tenant)) as followed:
            async for event in followed:
                if isinstance(event, RunFailed):  # Its words are for the operator.
                    event = replace(event, error="Something went wrong on our side.")
                # Streamed text is not journaled, so it has no id and leaves the browser's last one alone.
                yield {"data": event.to_json()} | ({"id": str(event.seq)} if event.seq else {})
        yield {"event": "end", "data": "end"}  # Or the browser would reconnect for ever.

    # It ends the stream at SIGTERM. Uvicorn would wait for a plain one, and the worker would never drain.
    return EventSourceResponse(events())


@app.get("/questions")
async def questions(account: Caller) -> list[Question]:
    require_role(account, "supervisor")
    return await worker.pending(tenant=account.tenant)


@app.post("/questions/{question_id}")
async def answer(question_id: int, given: Answer, account: Caller) -> Question:
    require_role(account, "supervisor")
    return await worker.resolve(question_id, given.decision, by=account.name, tenant=account.tenant)
