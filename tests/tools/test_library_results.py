"""What data, database and HTTP code returns and raises, with the real libraries."""

import base64
import io
import json
import sqlite3
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import aiohttp
import attrs
import botocore.config
import botocore.session
import grpc
import httpx2
import pandas as pd
import psycopg
import pydantic
import pytest
import requests
import sqlalchemy
import urllib3
from pydantic import BaseModel, Field, SecretStr
from servers import free_port
from sqlalchemy import ForeignKey, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship
from world import run

from durable_agent import Attachment, ImageUrl, Retry, tool
from durable_agent.testing import call, skip_backoff

pytestmark = pytest.mark.only_on("sqlite")  # The journal's database has no bearing on how a value is read.

MARKER = "zq-not-for-the-model"
LOST = "[could not be recorded: "


def outcome_of(journal, function):
    with skip_backoff():
        return run(journal, [tool(function, name="get", side_effect=False, retry=Retry(2))], call("get")).calls[0]


def result_of(journal, value):
    return outcome_of(journal, lambda: value).result


def test_data_frame_keeps_every_row(journal):
    frame = pd.DataFrame({"id": range(100), "total": [1.5, None] * 50, "at": pd.to_datetime(["2026-01-02", None] * 50)})
    rows = result_of(journal, frame)
    assert [row["id"] for row in rows] == list(range(100))
    assert rows[:2] == [{"id": 0, "total": 1.5, "at": "2026-01-02T00:00:00"}, {"id": 1, "total": None, "at": None}]


SALES = pd.DataFrame({"shop": ["a", "a", "b"], "total": [1, 2, 4]})


@pytest.mark.parametrize(
    ("value", "data"),
    [
        (SALES.groupby("shop").sum(), [{"shop": "a", "total": 3}, {"shop": "b", "total": 4}]),
        (SALES.groupby("shop").total.sum(), {"a": 3, "b": 4}),
        (SALES[["total", "total"]].head(1), [{"total": 1, "total (2)": 1}]),
        ({"sum": SALES.total.sum(), "any": SALES.total.any()}, {"sum": 7, "any": True}),
        (pd.Series(range(2000)).to_numpy(), list(range(2000))),
        ({"a": Decimal("1.10")}.values(), ["1.10"]),
        (io.StringIO("a,b"), "a,b"),
    ],
    ids=["index", "series", "same name twice", "numpy scalars", "long array", "view", "buffer"],
)
def test_tables_and_arrays_are_their_data(journal, value, data):
    assert result_of(journal, value) == data


class Base(DeclarativeBase):
    pass


class Customer(Base):
    __tablename__ = "customers"
    id: Mapped[int] = mapped_column(primary_key=True)
    password_hash: Mapped[str] = mapped_column(default=MARKER)
    orders: Mapped[list["Order"]] = relationship(back_populates="customer")


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    total: Mapped[int]
    customer_id: Mapped[int] = mapped_column(ForeignKey("customers.id"))
    customer: Mapped[Customer] = relationship(back_populates="orders")


ORDER = {"id": 7, "total": 80, "customer_id": 1}
CUSTOMER = {"id": 1, "password_hash": "**********"}


@pytest.fixture
def session(tmp_path):
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/shop.db")
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add(Order(id=7, total=80, customer=Customer(id=1)))
        session.commit()
        yield session
    engine.dispose()


def committed(session):
    order = session.get(Order, 7)
    session.commit()
    return order


def with_both_sides_loaded(session):
    order = session.get(Order, 7)
    assert order.customer.orders
    return order


@pytest.mark.parametrize(
    ("query", "data"),
    [
        (lambda session: session.scalars(select(Order)), [ORDER]),
        (lambda session: session.query(Order), [ORDER]),
        (lambda session: session.execute(select(Order)).all(), [{"Order": ORDER}]),
        (lambda session: session.execute(sqlalchemy.text("SELECT 1 AS id, 2 AS id")), [{"id": 1, "id (2)": 2}]),
        (lambda session: session.execute(select(Order.total)).mappings(), [{"total": 80}]),
        (committed, ORDER),
        (with_both_sides_loaded, ORDER | {"customer": CUSTOMER | {"orders": [ORDER]}}),
    ],
    ids=["scalars", "query", "rows", "join", "mappings", "committed", "relationships"],
)
def test_orm_results_are_their_columns(journal, session, query, data):
    assert outcome_of(journal, lambda: query(session)).result == data


def test_orm_object_that_can_no_longer_be_read_says_so(journal, session, caplog):
    order = committed(session)
    session.close()
    result = result_of(journal, order)
    assert result["id"] == 7 and result["total"].startswith(LOST)
    assert "expire_on_commit" in caplog.text


class Opaque:
    def __init__(self):
        self.password = MARKER


@pytest.mark.parametrize("value", [Opaque(), b"\xff" * 1000, io.BufferedReader(io.BytesIO(b"a"))], ids=type)
def test_part_that_cannot_be_recorded_is_named_to_the_model_and_the_log(journal, caplog, value):
    result = result_of(journal, {"id": 7, "more": value})
    assert result["id"] == 7 and result["more"].startswith(LOST)
    assert "Tool 'get'" in caplog.text and "could not be recorded" in caplog.text
    assert MARKER not in caplog.text + result["more"]


@dataclass(frozen=True)
class Login:
    user: Any = "ann"
    note: str = field(default=MARKER, repr=False)


@attrs.define
class AttrsLogin:
    user: str = "ann"
    note: str = attrs.field(default=MARKER, repr=False)


@pydantic.dataclasses.dataclass
class CheckedLogin:
    user: str = "ann"
    note: str = Field(default=MARKER, repr=False)


class ModelLogin(BaseModel):
    name: str = Field(default="ann", serialization_alias="user")
    note: str = Field(default=MARKER, repr=False)

    @pydantic.computed_field(repr=False)
    def derived(self) -> str:
        return MARKER


class Holder(BaseModel):
    typed: list[Login] = []
    unordered: frozenset[Login] = frozenset()
    loose: Any = None


ANN = {"user": "ann"}
EMPTY = {"typed": [], "unordered": [], "loose": None}


@pytest.mark.parametrize(
    ("make", "data"),
    [
        *[(kind, ANN) for kind in (Login, AttrsLogin, CheckedLogin, ModelLogin)],
        (lambda: Login(iter("a")), {"user": ["a"]}),
        (lambda: Login(SecretStr(MARKER)), {"user": "**********"}),
        (lambda: sqlalchemy.make_url(f"postgresql://ann:{MARKER}@127.0.0.1"), "postgresql://ann:***@127.0.0.1"),
        (lambda: Holder(typed=[Login()]), EMPTY | {"typed": [ANN]}),
        (lambda: Holder(unordered={Login()}), EMPTY | {"unordered": [ANN]}),
        (lambda: Holder(loose={"a": (ModelLogin(), AttrsLogin())}), EMPTY | {"loose": {"a": [ANN, ANN]}}),
        (lambda: pydantic.RootModel[list[ModelLogin]]([ModelLogin()]), [ANN]),
    ],
)
def test_field_that_is_kept_out_of_the_repr_is_kept_out_of_the_result(journal, make, data):
    assert outcome_of(journal, lambda: make()).result == data


@pytest.mark.parametrize("wrap", [lambda *all: ["Charts:", *all], lambda *all: Holder(loose=all)])
@pytest.mark.plain_journal
def test_attachments_are_journaled_as_content_parts(journal, journal_url, wrap):
    chart, url = Attachment(b"\x89PNG", "image/png", "chart.png"), "https://shop.example/a.png"
    outcome = outcome_of(journal, lambda: wrap(chart, ImageUrl(url)))
    assert '"[attachment 1: chart.png]","[attachment 2: image]"' in outcome.observation
    with closing(sqlite3.connect(journal_url)) as db:
        [(data,)] = db.execute("SELECT data FROM entries WHERE kind = 'tool'")
    urls = [f"data:image/png;base64,{base64.b64encode(chart.data).decode()}", url]
    assert json.loads(data) == {"parts": [{"type": "image_url", "image_url": {"url": each}} for each in urls]}


def test_lone_attachment_has_a_label_as_its_result(journal):
    assert outcome_of(journal, lambda: Attachment(b"%PDF", "application/pdf")).observation == (
        "[attachment 1: application/pdf]"
    )


class Handler(BaseHTTPRequestHandler):
    """Answers /STATUS/CODE with that status and AWS error code, and cuts the body of /cut short."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, code = [*self.path.strip("/").split("/"), ""][:2]
        body = json.dumps({"__type": code} if code else {"total": 80}).encode()
        self.send_response(200 if status == "cut" else int(status))
        self.send_header("Content-Length", str(len(body) + 100 * (status == "cut")))
        self.send_header("Set-Cookie", MARKER)
        self.send_header("Retry-After", "7")
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))


def with_urllib3(url):
    with urllib3.PoolManager() as pool:
        return pool.request("GET", url, retries=urllib3.Retry(0))


def with_urllib(url):
    with urllib.request.urlopen(url) as response:
        return response.read()


async def with_aiohttp(url):
    async with aiohttp.ClientSession() as client, client.get(url) as response:
        return await response.read()


@pytest.mark.parametrize("get", [requests.get, httpx2.get, with_urllib3, urllib.request.urlopen])
def test_http_response_is_its_status_and_body(journal, site, get):
    assert outcome_of(journal, lambda: get(f"{site}/200")).result == {"status": 200, "body": {"total": 80}}


@pytest.mark.parametrize("get", [requests.get, httpx2.get, with_urllib3, with_urllib, with_aiohttp])
def test_body_that_is_cut_short_is_retried(journal, site, get):
    outcome = outcome_of(journal, lambda: get(f"{site}/cut"))
    assert (outcome.category, outcome.attempts) == ("transient", 2)


@pytest.mark.parametrize(
    ("answer", "category"),
    [
        ("503/Unavailable", "transient"),
        ("429/Busy", "transient"),
        ("400/ThrottlingException", "transient"),
        ("400/ValidationException", "permanent"),
        ("cut", "transient"),
    ],
)
def test_botocore_errors_are_read_by_status_and_code(journal, site, answer, category):
    client = botocore.session.Session().create_client(
        "dynamodb",
        region_name="us-east-1",
        endpoint_url=f"{site}/{answer}",
        aws_access_key_id="dummy",
        aws_secret_access_key="dummy",
        config=botocore.config.Config(retries={"total_max_attempts": 1}),
    )
    with closing(client), skip_backoff() as waits:
        tables = tool(lambda: client.list_tables(), name="get", side_effect=False, retry=Retry(2))
        assert run(journal, [tables], call("get")).calls[0].category == category
    assert (waits == [7]) == (category == "transient" and answer != "cut")


def with_grpc(port):
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        return channel.unary_unary("/shop/Get")(b"")


@pytest.mark.parametrize(
    "connect",
    [
        lambda port: psycopg.connect(f"postgresql://ann@127.0.0.1:{port}/shop"),
        lambda port: sqlalchemy.create_engine(f"postgresql+psycopg://ann@127.0.0.1:{port}/shop").connect(),
        lambda port: with_urllib3(f"http://127.0.0.1:{port}"),
        with_grpc,
    ],
    ids=["psycopg", "sqlalchemy", "urllib3", "grpc"],
)
def test_server_that_is_down_is_retried(journal, connect):
    assert outcome_of(journal, lambda: connect(free_port())).category == "transient"


def test_grpc_method_that_does_not_exist_is_permanent(journal):
    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        outcome = outcome_of(journal, lambda: with_grpc(port))
        server.stop(0).wait()
    assert outcome.category == "permanent"


def test_table_that_does_not_exist_is_permanent(journal, session):
    assert outcome_of(journal, lambda: session.execute(sqlalchemy.text("SELECT * FROM gone"))).category == "permanent"


@pytest.mark.parametrize(
    ("sql", "login", "category"),
    [
        ("SELECT pg_terminate_backend(pg_backend_pid())", {}, "transient"),
        ("SELECT * FROM gone", {}, "permanent"),
        ("SELECT 1", {"password": "wrong"}, "permanent"),
    ],
)
def test_postgres_errors_are_told_apart(journal, postgres, sql, login, category):
    def query():
        with psycopg.connect(postgres.url, **login) as db:
            return db.execute(sql).fetchall()

    assert outcome_of(journal, query).category == category
