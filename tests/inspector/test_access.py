"""Who may read the inspector, and who may answer."""

import signal

import httpx2
import pytest
from inspecting import OWN_PAGE, answer, approval, mounted, sqlite

from durable_agent import InvalidInputError
from durable_agent.inspector import Inspector, User


@sqlite
def test_command_is_closed_without_its_token_and_never_logs_it(journal, start):
    question = approval(journal)
    process, url = start("--read-only")
    root, token = url.split("?token=")
    assert root.startswith("http://127.0.0.1:")
    with httpx2.Client(trust_env=False) as client, httpx2.Client(trust_env=False) as stranger:
        inbox = client.get(url, follow_redirects=True)
        assert "refund" in inbox.text and token not in f"{inbox.url}{inbox.text}{client.cookies}"
        assert 'method="post"' not in inbox.text and "several" not in inbox.text
        client.base_url = inbox.url
        assert answer(client, question, "approve").status_code == 403
        assert client.get(inbox.url, headers={"Host": "localhost:9000"}).status_code == 200
        assert client.get(url, headers={"Host": "localhost.example.com"}).status_code == 403
        for address in (root, f"{root}?token=é", url[:-1], inbox.url, f"{inbox.url}runs"):
            refused = stranger.get(address)
            assert refused.status_code == 403 and inbox.url.path not in f"{refused.text}{refused.headers}"
        copied = f"{inbox.url}runs?status=paused"
        for address in (
            f"{copied}&token={token}",
            f"{copied}?token={token}",
            f"{root}runs?token={token}&status=paused",
        ):
            stranger.cookies.clear()
            assert stranger.get(address, follow_redirects=True).raise_for_status().url == copied
    process.send_signal(signal.SIGINT)
    assert token not in "".join(process.communicate())
    assert process.returncode == 0 and journal.pending() == [question]


@sqlite
def test_nothing_is_answered_without_a_user_who_may_and_a_form_of_our_own(journal):
    async def by_header(request):
        name = request.headers.get("x-user")
        return name and User(name, read_only=name == "auditor")

    question = approval(journal)
    client = mounted(journal, authorize=by_header)
    assert client.get("runs").status_code == 403
    for headers in (
        OWN_PAGE,
        {"X-User": "auditor", **OWN_PAGE},
        {"X-User": "ops"},
        {"X-User": "ops", "Sec-Fetch-Site": "same-site"},
        {"X-User": "ops", "Origin": "http://testserver:81"},
    ):
        assert answer(client, question, "approve", headers).status_code == 403
    assert answer(mounted(journal, read_only=True), question, "approve").status_code == 403
    with pytest.raises(InvalidInputError, match="a User, or None"):
        answer(mounted(journal, True), question, "approve")
    with pytest.raises(InvalidInputError, match="authorize"):
        Inspector(journal, authorize=None)
    assert journal.pending() == [question]

    assert answer(client, question, "approve", {"X-User": "ops", "Origin": "http://testserver"}).status_code == 200
    assert journal.evidence(question.id).decided_by == "ops"
