"""The inspector mounted in a service, and a client that reads and answers it."""

import html
import re
import sqlite3
from contextlib import closing

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient
from world import REFUND, Gateway, asked

from durable_agent.inspector import Inspector, User

sqlite = pytest.mark.only_on("sqlite")
OWN_PAGE = {"Sec-Fetch-Site": "same-origin"}
ODD_ID = "../a/b?c=1&d#é ☃%2F+"
SCRIPT = "<script>document.title='ran'</script><img src=x>"


def mounted(journal, user=User("ops"), **options):  # noqa: B008
    inspector = Inspector(journal, **{"authorize": lambda request: user} | options)
    return TestClient(Starlette(routes=[Mount("/admin/agents", inspector)]), "http://testserver/admin/agents/")


def answer(client, question, decision, headers=OWN_PAGE, **fields):
    return client.post(f"answer?id={question.id}", data={"decision": decision, **fields}, headers=headers)


def approval(journal, *replies, **settings):
    return asked(journal, [Gateway().refund_tool(needs_approval=True)], *replies or [REFUND], **settings)


def links(page):
    return [html.unescape(found) for found in re.findall(r'(?:href|src)="(/[^"]*)"', page.text)]


def crawl(client):
    """Every page that links lead to from the inbox."""
    pages, waiting = {}, ["/admin/agents/"]
    while waiting:
        if (path := waiting.pop().partition("#")[0]) not in pages:
            pages[path] = client.get(f"http://testserver{path}").raise_for_status()
            waiting += links(pages[path])
    return pages


def reword(journal_url, question, detail):
    """Change an open question, as a second resume does when it has learnt more about a doubt."""
    with closing(sqlite3.connect(journal_url)) as db, db:
        db.execute("UPDATE questions SET detail = ? WHERE id = ?", (detail, question.id))
