"""An application's own database, and a tool with `transaction=` in each of the ways that one can be written."""

import os
import signal
from contextlib import contextmanager

from sqlalchemy import Connection, NullPool, create_engine, insert, select, text
from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker

from durable_agent import Retry, tool

STYLES = ["core", "orm", "async-core", "async-orm"]


class Base(DeclarativeBase):
    pass


class Credit(Base):
    __tablename__ = "credits"
    __mapper_args__ = {"eager_defaults": False}  # noqa: RUF012
    id: Mapped[int] = mapped_column(primary_key=True)
    account: Mapped[str]
    currency: Mapped[str] = mapped_column(server_default="EUR")


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


class Bank:
    def __init__(self, url):
        self.url, self._engines = url, []
        self.engine = create_engine(url, poolclass=NullPool)
        Base.metadata.create_all(self.engine)

    def sql(self, statement):
        with self.engine.begin() as connection:
            result = connection.execute(text(statement))
            return result.all() if result.returns_rows else None

    @property
    def credited(self):
        with self.engine.connect() as connection:
            return sorted(connection.scalars(select(Credit.account)))

    def connect(self, style="core", url=None, **options):
        url = url or self.url
        if "async" in style:
            return create_async_engine(url.replace("sqlite:", "sqlite+aiosqlite:"), poolclass=NullPool, **options)
        self._engines.append(create_engine(url, **options))
        return self._engines[-1]

    def tool(self, style="core", then=lambda db: None, engine=None, **options):
        """It credits an account, and calls `then` with its sync session or connection before it returns."""
        engine = engine or self.connect(style)

        def core(account: str, db: Connection):
            db.execute(insert(Credit).values(account=account))
            return then(db) or db.execute(select(Credit).where(Credit.account == account))

        def orm(account: str, db: Session):
            db.add(credit := Credit(account=account))
            return then(db) or [credit]

        async def async_core(account: str, db: AsyncConnection):
            return await db.run_sync(lambda inner: core(account, inner))

        async def async_orm(account: str, db: AsyncSession):
            return await db.run_sync(lambda inner: orm(account, inner))

        function = {"core": core, "orm": orm, "async-core": async_core, "async-orm": async_orm}[style]
        source = {"orm": sessionmaker, "async-orm": async_sessionmaker}.get(style, lambda same: same)(engine)
        return tool(function, **{"name": "credit", "transaction": source, "retry": Retry(initial=0)} | options)


@contextmanager
def bank_at(url):
    bank = Bank(url)
    try:
        yield bank
    finally:
        for engine in bank._engines:
            engine.dispose()
