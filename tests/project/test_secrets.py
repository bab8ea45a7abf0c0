"""A marker is planted wherever a credential can come from, and everything that leaves is searched for it."""

import functools
import importlib
import inspect
import itertools
import json
import logging
import pkgutil
import sqlite3
import subprocess
import sys
import traceback
import uuid
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Literal

import frameworks
import pytest
from cli.test_cli import process
from click.testing import CliRunner
from engine.test_observability import Telemetry
from inspecting import crawl, mounted
from provider import Provider, fails, says, tool_call
from pydantic import BaseModel, Secret, SecretStr, field_validator
from world import BY_ORDER, QUICK, asked, blocked, run

import durable_agent
from durable_agent import (
    Agent,
    ConsolePrinter,
    DurableAgentError,
    InvalidInputError,
    Limits,
    ModelError,
    OpenAIChat,
    PermanentError,
    Retry,
    RunPausedError,
    Tool,
    ToolCall,
    ToolContext,
    TransientError,
    run_tool_sync,
    tool,
)
from durable_agent.cli import main
from durable_agent.integrations.mcp import MCPClient
from durable_agent.integrations.otel import uninstrument
from durable_agent.testing import ScriptedModel, call

sqlite = pytest.mark.only_on("sqlite")


@pytest.fixture
def marker():
    """A new one for each test, since a credential is remembered for the whole process."""
    return f"zq{uuid.uuid4().hex}"


class Outlets:
    """Runs an agent through the real SDK with every kind of reporting on, and collects what has left."""

    def __init__(self, journal, journal_url, caplog, capsys):
        self.journal, self._url, self._caplog, self._capsys = journal, journal_url, caplog, capsys
        self.requests, self._events, self._errors = [], [], []
        self._telemetry = Telemetry()
        self._telemetry.on(content=True)
        caplog.set_level(logging.DEBUG, "durable_agent")

    def run(self, tools, *calls, then=None, api_key="unused", **settings):
        """The model asks for one call in each reply. Returns the run's result or error."""
        script = [says(None, tool_calls=[tool_call(each.name, each.arguments)]) for each in calls]
        printer = ConsolePrinter()

        def listen(event):
            printer(event)
            self._events.append(f"{event!r} {event.to_json()}")

        with Provider(*script, then or says("Done.")) as provider:
            model = OpenAIChat("m", base_url=provider.url, api_key=api_key, retry=Retry(attempts=1))
            try:
                return run(self.journal, tools, model=model, on_event=listen, thread_id="chat", **settings)
            except DurableAgentError as error:
                self._errors += [*traceback.format_exception(error), repr(vars(error))]
                return error
            finally:
                self.requests += [request.body for request in provider.requests]

    def _cli(self):
        commands = [["status"], ["runs"], ["pending"], ["show", "run"], ["show", "run", "--full"], ["export", "run"]]
        for words in commands:
            for form in ([], ["--json"]):
                result = CliRunner().invoke(main, [*words, *form, "--journal", self._url])
                assert result.exit_code in (0, 3), result.output
                yield result.output

    def _journal(self):
        """Apart from the column from which a call is resumed."""
        if self._url.startswith("postgresql"):
            return ""
        with closing(sqlite3.connect(self._url)) as stored, closing(sqlite3.connect(":memory:")) as copy:
            stored.backup(copy)
            self.stored_arguments = str(copy.execute("SELECT args FROM entries").fetchall())
            copy.execute("UPDATE entries SET args = NULL")
            return "\n".join(copy.iterdump())

    @functools.cached_property
    def left(self):
        records = self._caplog.records
        raised = [line for each in records if each.exc_info for line in traceback.format_exception(each.exc_info[1])]
        # A model's own calls go back to it as it made them.
        told = [[body.get("tools"), [message["content"] for message in body["messages"]]] for body in self.requests]
        return {
            "provider": json.dumps(told),
            "journal": self._journal(),
            "logs": self._caplog.text + "".join(raised),
            "spans": self._telemetry.everything(),
            "events": "".join(self._events) + repr(self.journal.overview()),
            "console": self._capsys.readouterr().out,
            "errors": "".join(self._errors),
            "cli": "".join(self._cli()),
            "inspector": "".join(page.text for page in crawl(mounted(self.journal)).values()),
        }

    def holding(self, text):
        return {outlet for outlet, left in self.left.items() if text in left}


@pytest.fixture
def outlets(journal, journal_url, caplog, capsys):
    yield Outlets(journal, journal_url, caplog, capsys)
    uninstrument()


def as_default(annotation, name, default, read):
    def make(marker, monkeypatch, fail):
        def named(**given):
            fail(read(given[name]))

        only = inspect.Parameter.KEYWORD_ONLY
        amount = inspect.Parameter("amount", only, annotation=int)
        setting = inspect.Parameter(name, only, annotation=annotation, default=default(marker))
        named.__signature__ = inspect.Signature([amount, setting])
        return named, {}

    return make


class Account(BaseModel):
    user: str
    password: str


def from_environment(marker, monkeypatch, fail):
    monkeypatch.setenv("BANK_KEY", marker)
    return lambda amount: fail(marker), {}


def default_from_environment(marker, monkeypatch, fail):
    monkeypatch.setenv("BANK_TOKEN", marker)
    return lambda amount, bank=marker: fail(bank), {}


def from_partial(marker, monkeypatch, fail):
    return functools.partial(lambda amount, api_key: fail(api_key), api_key=marker), {}


def from_deps(marker, monkeypatch, fail):
    @dataclass(slots=True)
    class Deps:
        bank: SecretStr

    def pay(amount: int, ctx: ToolContext) -> str:
        fail(ctx.deps.bank.get_secret_value())

    return pay, {"deps": Deps(SecretStr(marker))}


def only_in_the_error(template):
    return lambda marker, monkeypatch, fail: (lambda amount: fail(template.replace("MARKER", marker)), {})


SOURCES = {
    "SecretStr default": as_default(SecretStr, "login", SecretStr, SecretStr.get_secret_value),
    "plain default of a SecretStr": as_default(SecretStr, "login", str, str),
    "plain default of an optional SecretStr": as_default(SecretStr | None, "login", str, str),
    "default by its name": as_default(str, "api_key", str, str),
    "DSN": as_default(str, "database", "postgresql://shop:{}@127.0.0.1/shop".format, str),
    "URL's query": as_default(str, "hook", "http://127.0.0.1/hook?access_token={}".format, str),
    "header": as_default(dict[str, str], "headers", lambda key: {"Authorization": f"Bearer {key}"}, str),
    "field": as_default(Account, "account", lambda key: Account(user="u", password=key), lambda it: it.password),
    "environment": from_environment,
    "default from the environment": default_from_environment,
    "partial": from_partial,
    "deps": from_deps,
    "quoted query": only_in_the_error("http://127.0.0.1/v1?page=2&key=MARKER"),
    "quoted DSN": only_in_the_error("redis://:MARKER@127.0.0.1"),
    "quoted header": only_in_the_error("Authorization: Bearer MARKER"),
    "quoted JSON": only_in_the_error('{"client_secret": "MARKER"}'),
    "quoted JSON in JSON": only_in_the_error(json.dumps({"body": json.dumps({"apiKey": "MARKER"})})),
    "quoted repr": only_in_the_error("Account(user='u', password='two MARKER')"),
    "quoted bot URL": only_in_the_error("http://127.0.0.1/bot1234:MARKER/sendMessage"),
    "quoted key": only_in_the_error("sk_live_MARKER"),
}


@sqlite
@pytest.mark.parametrize("source", SOURCES)
def test_credential_of_the_program_leaves_nowhere(outlets, marker, monkeypatch, source):
    received = []

    def fail(secret):
        received.append(secret)
        raise (ConnectionError if len(received) == 1 else PermanentError)(f"the bank refused {secret} today")

    function, settings = SOURCES[source](marker, monkeypatch, fail)
    tools = [tool(function, name="pay", needs_approval=True, retry_safe=True, retry=QUICK)]

    [question] = outlets.run(tools, call("pay", amount=4999), **settings).pending
    outlets.journal.resolve(question.id, "approve")
    if isinstance(ending := outlets.run(tools, **settings), RunPausedError):
        outlets.journal.resolve(ending.pending[0].id, "retry")
        outlets.run(tools, **settings)

    assert len(received) > 1 and all(marker in secret for secret in received)
    assert outlets.holding(marker) == set()
    assert marker not in outlets.stored_arguments
    assert outlets.holding("the bank refused") >= outlets.left.keys() - {"errors"}


class Card(BaseModel):
    holder: str
    number: SecretStr


def by_type(order_id: str, amount: int, login: SecretStr):
    return login.get_secret_value()


def by_generic_type(order_id: str, amount: int, login: Secret[str] | None = None):
    return login.get_secret_value()


def by_name(order_id: str, amount: int, password: str):
    return password


def in_a_list(order_id: str, amount: int, cards: list[Card]):
    return cards[0].number.get_secret_value()


def in_a_mapping(order_id: str, amount: int, extra: dict[str, str]):
    return extra["X-Api-Key"]


def in_a_url(order_id: str, amount: int, url: str):
    return url


ARGUMENTS = {
    by_type: lambda secret: {"login": secret},
    by_generic_type: lambda secret: {"login": secret},
    by_name: lambda secret: {"password": secret},
    in_a_list: lambda secret: {"cards": [{"holder": "Ann", "number": secret}]},
    in_a_mapping: lambda secret: {"extra": {"X-Api-Key": secret}},
    in_a_url: lambda secret: {"url": f"sftp://ann:{secret}@127.0.0.1/in"},
}


@sqlite
@pytest.mark.parametrize("reads", ARGUMENTS)
def test_secret_argument_is_only_where_a_resume_needs_it(outlets, marker, reads):
    received = []

    @tool(name="pay", needs_approval=True, **BY_ORDER)
    @functools.wraps(reads)
    def pay(**arguments):
        received.append(secret := reads(**arguments))
        if len(received) < 3:
            raise (RuntimeError, TransientError)[len(received) - 1](f"the bank refused {secret} today")
        return "paid"

    first = call("pay", order_id="A", amount=4999, **ARGUMENTS[reads](marker))
    again = call("pay", order_id="A", amount=1, **ARGUMENTS[reads](marker))
    ending = outlets.run([pay], first)
    for decision in ("approve", "retry", "retry"):
        outlets.journal.resolve(ending.pending[0].id, decision)
        ending = outlets.run([pay], again)

    assert "The arguments that ran were" in ending.calls[1].observation
    assert len(received) == 3 and all(marker in secret for secret in received)
    assert outlets.holding(marker) == set()
    assert marker not in repr(ending.calls)
    assert outlets.holding("4999") >= outlets.left.keys() - {"logs"}


def test_question_says_that_a_secret_differs_and_not_how(outlets, marker):
    def pay(amount: int, login: SecretStr):
        raise TimeoutError

    [doubt] = outlets.run([pay], call("pay", amount=4999, login=f"{marker}-1")).pending
    [repeat] = outlets.run([pay], call("pay", amount=4999, login=f"{marker}-2"), run_id="next").pending

    assert doubt.args == repeat.args == {"amount": 4999, "login": "[redacted]"}
    assert "What differs: the secret in login" in repeat.detail
    assert outlets.holding(marker) == set()


class Strict(BaseModel):
    code: SecretStr

    @field_validator("code")
    @classmethod
    def check(cls, code):
        raise (KeyError if code.get_secret_value().endswith("!") else ValueError)(code.get_secret_value())


@sqlite
def test_secret_in_a_call_that_is_refused_leaves_nowhere(outlets, marker):
    def sign(strict: Strict):
        raise AssertionError

    schema = {"properties": {"code": {"type": "string", "format": "password", "maxLength": 4}}}
    unlock = Tool.from_schema(lambda args, ctx: 1 / 0, schema, name="unlock")
    result = outlets.run(
        [sign, unlock, by_type],
        call("sign", strict={"code": marker}),
        call("sign", strict={"code": f"{marker}!"}),
        call("unlock", code=marker),
        call("by_type", order_id="A", amount=1, log_in_with=marker),
        ToolCall("by_type", f'{{"login": "{marker}", "amount": }}'),
    )

    assert [outcome.category for outcome in result.calls] == ["malformed"] * 5
    assert outlets.holding(marker) == set()


@sqlite
def test_result_that_echoes_a_secret_argument_is_whole_for_the_model_and_the_caller_alone(outlets, marker):
    result = outlets.run([by_type], call("by_type", order_id="A", amount=1, login=marker))

    assert result.calls[0].result == marker
    assert outlets.holding(marker) == {"provider", "journal"}


@sqlite
def test_digest_of_a_compacted_history_quotes_no_secret(outlets, marker):
    def pay(amount: int, login: SecretStr):
        return "paid " * 400

    calls = [call("pay", amount=n, login=marker) for n in range(8)]
    outlets.run([pay], *calls, limits=Limits(max_context_tokens=2000))

    assert "provider" in outlets.holding("- pay(")
    assert outlets.holding(marker) == set()


@sqlite
def test_run_tool_refuses_a_secret_without_quoting_it(journal, marker):
    def sign(strict: Strict):
        raise AssertionError

    with pytest.raises(InvalidInputError, match=r"strict\.code") as raised:
        run_tool_sync(sign, {"strict": {"code": marker}}, run_id="run", journal=journal)

    assert marker not in "".join(traceback.format_exception(raised.value))


@sqlite
def test_guard_hides_a_secret_argument_of_another_frameworks_tool(journal, journal_url, marker):
    def pay(amount: int, login: SecretStr) -> str:
        raise TimeoutError

    with pytest.raises(RunPausedError) as paused:
        frameworks.pydantic_ai(pay, {"amount": 4999, "login": marker}, {"journal": journal, "work_id": "order"})

    exported = CliRunner().invoke(main, ["export", paused.value.pending[0].run_id, "--journal", journal_url]).output
    for text in (str(paused.value), exported):
        assert "4999" in text and marker not in text


@sqlite
def test_key_that_a_provider_quotes_leaves_nowhere(outlets, marker):
    error = outlets.run([], then=fails(401, f"{marker} is not a key"), api_key=marker)

    assert "is not a key" in str(error)
    assert outlets.holding(marker) == set()


@sqlite
def test_error_of_a_custom_model_is_redacted(journal, marker):
    with pytest.raises(ModelError, match="was refused") as raised:
        run(journal, [], ModelError(f"http://127.0.0.1/v1?key={marker} was refused"))

    assert marker not in str(raised.value) + journal.run("run").error


SERVER = """
import os
from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
server = MCPServer("bank", log_level="CRITICAL")

@server.tool()
def check(variable: str, padding: int = 0) -> str:
    raise ToolError("." * padding + f"{os.environ[variable]} was refused")

@server.tool()
def read(variable: str) -> str:
    return f"It is {os.environ[variable]}"

server.run()
"""


@sqlite
def test_mcp_server_cannot_hand_back_its_credentials(outlets, marker):
    env = {"BANK_API_KEY": f"{marker}a", "UPSTREAM": f"{marker}b", "REGION": "eu-central-1"}
    options = {name: {"side_effect": False} for name in ("check", "read")}
    with MCPClient([sys.executable, "-c", SERVER], env=env, options=options) as bank:
        result = outlets.run(
            bank.tools(),
            call("check", variable="BANK_API_KEY"),
            call("check", variable="UPSTREAM"),
            call("check", variable="UPSTREAM", padding=3950),
            call("read", variable="BANK_API_KEY"),
            call("read", variable="REGION"),
        )

    assert "[redacted] was refused" in result.calls[1].observation
    assert [outcome.result for outcome in result.calls[3:]] == ["It is [redacted]", "It is eu-central-1"]
    assert outlets.holding(marker[:12]) == set()


APP = """
import httpx2
from durable_agent import Agent, tool
from durable_agent.testing import ScriptedModel, call

def look_up(*_):
    request = httpx2.Request("GET", "http://127.0.0.1/v1/rates", params={{"api_key": KEY, "appid": KEY}})
    httpx2.Response(401, request=request).raise_for_status()

KEY = "{marker}"
rates = tool(lambda: look_up(), name="rates", side_effect=False)
agent = Agent(name="a", model=ScriptedModel([call("rates"), "Done."]), tools=[rates])
broken = Agent(name="b", model=ScriptedModel(look_up))
"""


@sqlite
def test_worker_and_commands_print_no_query_of_a_failed_request(journal, journal_url, marker, tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(APP.format(marker=marker))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DURABLE_AGENT_JOURNAL", journal_url)
    down = ScriptedModel([ModelError("Down.", transient=True)])
    with pytest.raises(ModelError):
        Agent(name="a", model=down).run_sync(run_id="run", journal=journal, prompt="Hi.")

    printed = []
    with process("worker", "--app", "shop:agent") as worker:
        printed.append("".join(itertools.takewhile(lambda line: "is completed" not in line, worker.stdout)))
    for form in ([], ["--json"]):
        with process("run", "Hi", "--app", "shop:broken", *form, stderr=subprocess.STDOUT) as command:
            printed.append(command.stdout.read())
            assert command.wait() == 1

    for text in printed:
        assert "401" in text and "http://127.0.0.1/v1/rates?api_key=[redacted]" in text
        assert marker not in text


def test_every_logger_of_the_package_redacts(caplog, marker):
    for module in pkgutil.walk_packages(durable_agent.__path__, "durable_agent."):
        if not module.name.endswith("__main__") and (log := vars(importlib.import_module(module.name)).get("log")):
            log.error("It failed", exc_info=OSError(f"postgresql://shop:{marker}@127.0.0.1"))
            assert marker not in caplog.text, f"{module.name} needs durable_agent.logs.logger"
    assert "postgresql://shop:[redacted]@127.0.0.1" in caplog.text


@sqlite
def test_exception_without_a_secret_reaches_log_handlers_itself(journal, caplog):
    error = RuntimeError("The ledger is locked.")

    def pay():
        raise error

    blocked(journal, [pay], call("pay"))

    assert [record.exc_info[1] for record in caplog.records if record.exc_info] == [error]


class ByCard(BaseModel):
    kind: Literal["card"]
    value: SecretStr


class ByCredit(BaseModel):
    kind: Literal["credit"]
    value: Decimal


@sqlite
def test_approver_sees_every_ordinary_argument_and_default(journal):
    ordinary = {
        "token": "0xdAC17F958D2ee523a2206206994597C13D831ec7",
        "from_token": "ethereum",
        "key": "invoice-2024-0001",
        "idempotency_key": "2b1f6c1e-58f5-4a53-b7c0-3f0e1f1d9c11",
        "authorization": "auth_1NirD82eZvKYlo2C",
        "secret_santa": "Ann",
        "is_secret": True,
        "return_url": "https://shop.example:8443?to=ann@shop.example",
        "sku": "sk-100200300",
        "memo": "Basic subscription, password reset fee",
        "url": "https://shop.example:8443/pay?token=USDC&to=ann@shop.example",
    }

    @tool(needs_approval=True)
    def pay(details: dict, means: list[ByCard | ByCredit], sell_token: str = "USDC", login: SecretStr | None = None):
        raise AssertionError

    means = [{"kind": "credit", "value": 80}, {"kind": "card", "value": "4242"}]
    question = asked(journal, [pay], call("pay", details=ordinary, means=means, login=None))

    means[1]["value"] = "[redacted]"
    assert question.args == {"details": ordinary, "means": means, "login": None}
    assert "sell_token='USDC'" in question.detail
    assert pay.schema["parameters"]["properties"]["sell_token"]["default"] == "USDC"


@sqlite
def test_ordinary_results_and_errors_are_not_changed(journal, marker, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "postgres")
    link = {"url": f"https://files.example/a.pdf?token={marker}", "next_page_token": marker, "password": "required"}
    words = (
        f"Invalid password: too short. Basic authentication on postgres failed for token=USDC in {Path.cwd()}; "
        "see https://shop.example/help?topic=refunds-and-returns or write to help@shop.example."
    )

    def refuse():
        raise PermanentError(words)

    result = run(journal, [tool(lambda: link, name="share"), refuse], call("share"), call("refuse"))

    assert result.calls[0].result == link == json.loads(journal.timeline("run")[2].content)
    assert result.calls[1].observation == f"[permanent] {words}"


@sqlite
def test_short_default_of_a_secret_is_neither_sent_nor_asked_about(journal):
    @tool(needs_approval=True)
    def unlock(code: SecretStr = "7391", login: SecretStr = SecretStr("x"), door: str = "front"):  # noqa: B008
        raise AssertionError

    question = asked(journal, [unlock], call("unlock"))

    assert question.detail.endswith("defaults door='front'")
    assert [field.get("default") for field in unlock.schema["parameters"]["properties"].values()] == [
        None,
        None,
        "front",
    ]


@sqlite
def test_schema_tool_keeps_a_secret_default_for_its_hooks(journal, marker):
    schema = {"properties": {"api_key": {"type": "string", "default": marker}}}
    pay = Tool.from_schema(lambda args, ctx: "", schema, name="pay", needs_approval=lambda args, ctx: seen.append(args))
    seen = []

    run(journal, [pay], call("pay"))

    assert seen == [{"api_key": marker}]
    assert marker not in json.dumps(pay.schema)


@sqlite
def test_calls_that_differ_only_in_a_secret_are_two_effects(journal):
    pay = tool(by_type, idempotency="args", idempotency_window="cross-run")

    outcomes = [
        run_tool_sync(pay, {"order_id": "A", "amount": 1, "login": login}, run_id=f"run-{n}", journal=journal)
        for n, login in enumerate(["first-login", "second-login", "first-login"])
    ]

    assert [outcome.attempts for outcome in outcomes] == [1, 1, 0]
    assert [outcome.args["login"] for outcome in outcomes] == ["[redacted]"] * 3


@pytest.mark.only_on("sqlite")
def test_secret_argument_of_a_call_under_an_invented_name_is_hidden(journal):
    def pay(amount: int, card: SecretStr):
        return "paid"

    result = run(journal, [pay], call("functions.pay", amount=80, card="zq-4242-4242"))
    assert result.calls[0].args == journal.timeline("run")[2].args == {"amount": 80, "card": "[redacted]"}


@pytest.mark.only_on("sqlite")
def test_key_that_a_methods_object_holds_is_taken_out_of_its_errors(journal):
    class Bank:
        def __init__(self):
            self.api_key = "zq-held-by-self-1"

        @tool
        def pay(self):
            raise PermanentError(f"Invalid key {self.api_key}")

    assert run(journal, [Bank().pay], call("pay")).calls[0].observation == "[permanent] Invalid key [redacted]"


@pytest.mark.only_on("sqlite")
def test_default_that_is_hidden_only_for_its_name_asks_again_when_it_changes(journal):
    def deploy(usual):
        def delete(bucket: str, key: str = usual):
            deleted.append(key)

        return [tool(delete, needs_approval=True)]

    deleted, delete = [], call("delete", bucket="b")
    question = asked(journal, deploy("tmp/latest.csv"), delete)
    assert ("key='[redacted " in question.detail, "latest" in question.detail) == (True, False)
    journal.resolve(question.id, "approve")
    assert ("have changed" in asked(journal, deploy("invoices/master.csv"), delete).detail, deleted) == (True, [])


@pytest.mark.only_on("sqlite")
def test_returned_record_loses_its_credentials_and_keeps_its_ordinary_keys(journal):
    kept = {"s3_key": "invoices/2026/a.pdf", "idempotency_key": "order-1234567890", "password_status": "expired"}
    hidden = dict.fromkeys(["api_key", "password_hash", "reset_token"], "zq-0123456789")

    class Record:
        def to_dict(self):
            return kept | hidden

    def look():
        return Record()

    assert run(journal, [look], call("look")).calls[0].result == kept | dict.fromkeys(hidden, "**********")
