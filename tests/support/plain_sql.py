"""Reading a journal as a person does at a database's own prompt, with no help from the package."""

import sqlite3
from contextlib import closing

import psycopg


def select(url, sql):
    if "://" not in url:
        with closing(sqlite3.connect(f"file:{url}?mode=ro", uri=True)) as db:
            return db.execute(sql).fetchall()
    server, _, schema = url.partition("?schema=")
    with psycopg.connect(server, options=f"-c search_path={schema}") as db:
        return db.execute(sql).fetchall()
