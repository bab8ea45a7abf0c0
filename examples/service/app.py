"""The HTTP side. Every route learns its tenant from the caller's token, and passes it to the worker."""

import json
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Cookie, Depends, FastAPI, Header, HTTPException, Request
from fastapi.responses import FileResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from gateway import Gateway
from pydantic import BaseModel, Field
from sse_starlette import EventSourceResponse

from durable_agent import DecisionError, InvalidInputError, Question, RunInfo, RunPausedError, Worker
from service.accounts import Account, issue_tokens
from service.chat import Chat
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
        if question.reason != "input":  # That kind is for the customer.
            log.info("A supervisor of %r is needed for question %d", question.tenant, question.id)


worker = Worker(DATA / "runs.db", [agent], deps=shop_of, on_pause=page_supervisor, stream=True)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with worker:
        yield


app = FastAPI(lifespan=lifespan, openapi_url=None)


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
    """The client's own name for the message. Sending the same message again changes nothing."""
    text: str = Field(min_length=1, max_length=4000)
    question: int | None = Field(None, ge=0, lt=2**63)
    """The question that the page was showing, if there was one."""


class Answer(BaseModel, extra="forbid"):
    decision: Literal["approve", "deny", "done", "retry", "skip", "abandon"]
    version: str = Field(pattern=r"^\w{1,64}$")
    """That of the question as the supervisor saw it."""


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("chat.html"))


@app.get("/me")
async def me(account: Caller) -> Account:
    return account


@app.post("/messages", status_code=204)
async def say(message: Message, account: Caller) -> None:
    require_role(account, "customer")
    await Chat(worker, account).say(message.id, message.text, message.question)


@app.get("/events/{tenant}/{name}")
async def follow(
    tenant: str,
    name: str,
    account: Caller,
    last_event_id: Annotated[str, Header(pattern=r"^[1-9][0-9]{0,8}\.[0-9]{1,9}$")] = "1.0",
) -> EventSourceResponse:
    # The path names the customer so that each has a cookie of their own, also when two share a browser.
    if account != Account(name, tenant, "customer"):
        raise HTTPException(403, "This is not your conversation.")
    number, after = map(int, last_event_id.split("."))
    # Streamed text is not journaled, so it has no id and leaves the browser's last one alone.
    lines = (
        {"id": place, "data": json.dumps(asdict(line)), "retry": 1000}
        async for place, line in Chat(worker, account).follow(number, after)
    )
    # It ends the stream at SIGTERM. Uvicorn would wait for a plain one, and the worker would never drain.
    return EventSourceResponse(lines)


@app.get("/questions")
async def questions(account: Caller) -> list[Question]:
    require_role(account, "supervisor")
    pending = await worker.pending(tenant=account.tenant)
    return [question for question in pending if question.reason != "input"]


@app.post("/questions/{question_id}")
async def answer(question_id: int, given: Answer, account: Caller) -> Question:
    require_role(account, "supervisor")
    try:
        return await worker.resolve(
            question_id, given.decision, version=given.version, by=account.name, tenant=account.tenant
        )
    except (DecisionError, InvalidInputError) as error:
        raise HTTPException(409, str(error)) from None
