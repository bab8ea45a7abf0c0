"""Filtering the inbox, and answering many questions at once."""

import re

import pytest
from inspecting import OWN_PAGE, approval, mounted, reword, sqlite
from world import REFUND, Gateway, asked, blocked, run

from durable_agent import RunPausedError, TransientError, ask_user
from durable_agent.inspector import User
from durable_agent.testing import call


def refund_of(journal, order, **settings):
    return approval(journal, call("refund", order_id=order, amount=80), run_id=f"run {order}", **settings)


def doubt(journal, **settings):
    return blocked(journal, [Gateway().refund_tool(after=[TransientError()])], REFUND, **settings)


def post(client, questions, **fields):
    ticked = {f"q{question.id}": question.version for question in questions}
    return client.post("answer-several", data=ticked | fields, headers=OWN_PAGE)


def outcomes(report):
    return {
        int(number): word for number, word in re.findall(r'id="line-(\d+)">\s*<p><span class="badge (\S+)"', report)
    }


@sqlite
@pytest.mark.plain_journal
def test_only_the_questions_that_the_confirmation_showed_are_answered(
    journal, journal_url, inbox_with_or_without_script
):
    plain, unticked, taken, changed = (refund_of(journal, f"Größe-{n}") for n in range(4))
    other, page = refund_of(journal, "other"), inbox_with_or_without_script()
    assert page.locator("#tool-suggestions option").get_attribute("value") == "refund"
    page.get_by_label("Search").fill(" GRÖSSE ")
    page.get_by_label("Search").press("Enter")
    page.get_by_text("4 open questions").wait_for()
    page.get_by_role("link", name="Answer all 4 together").click()
    page.get_by_label(f"Answer question {unticked.id}").uncheck()
    assert page.locator(".group li code").all_inner_texts() == [
        f'refund(order_id="Größe-{n}", amount=80)' for n in range(4)
    ]
    page.get_by_text("Add a message").click()
    page.get_by_label("Note for the record").fill("the outage")
    page.get_by_role("button", name="Confirm").press("Enter")
    page.get_by_role("alert").get_by_text("Choose an answer").wait_for()
    assert len(journal.pending()) == 5

    late = refund_of(journal, "Größe-late")
    journal.resolve(taken.id, "deny", by="night-shift")
    reword(journal_url, changed, "it is another matter now")
    page.get_by_role("radio", name="Approve").check()
    page.get_by_role("button", name="Confirm").press("Enter")
    page.get_by_role("heading", name="Answers recorded: 1 of 3").wait_for()
    assert "night-shift" in page.locator(f"#line-{taken.id}").inner_text()
    assert "has changed" in page.locator(f"#line-{changed.id}").inner_text()
    assert [question.id for question in journal.pending()] == [unticked.id, changed.id, other.id, late.id]
    assert [note.data["note"] for note in journal.notes(plain.run_id) if note.kind == "decision"] == ["the outage"]
    page.get_by_role("link", name="Back to the inbox").click()
    page.get_by_text("3 open questions").wait_for()


@sqlite
def test_selected_questions_of_several_reasons_each_get_their_own_answer(journal, inbox_with_or_without_script):
    with pytest.raises(RunPausedError) as raised:
        run(journal, [ask_user], call("ask_user", question="Which day?"), run_id="asking")
    selected = [*raised.value.pending, doubt(journal), refund_of(journal, "B")]
    other, page = refund_of(journal, "C"), inbox_with_or_without_script()
    for question in selected:
        page.get_by_label(f"Select question {question.id}").check()
    page.get_by_role("button", name="Answer the selected").click()
    page.get_by_role("radio", name="It happened").check()
    page.get_by_role("radio", name="Answer").check()
    page.get_by_label("Your answer to each").fill("Friday")
    page.get_by_role("button", name="Confirm").press("Enter")
    page.get_by_role("heading", name="Answers recorded: 2 of 3").wait_for()
    assert [journal.evidence(question.id).decision for question in [*selected, other]] == ["answer", "done", None, None]
    assert journal.evidence(selected[0].id).call.content == "Friday"


def test_form_of_many_answers_stays_within_its_tenant_and_is_safe_to_send_again(journal):
    ours, theirs = refund_of(journal, "A", tenant="north"), refund_of(journal, "secret", tenant="south")
    stopped = doubt(journal, tenant="north")
    journal.cancel("run")
    client, choices = mounted(journal, User("ops", tenant="north")), {"decision-approval": "approve"}
    for address in ("several?all=1", f"several?q{ours.id}=x&q{theirs.id}=x"):
        listed = client.get(address).text
        assert "run A" in listed and "secret" not in listed
    assert post(mounted(journal, read_only=True), [ours], **choices).status_code == 403

    for expected in ("recorded", "already-answered"):
        report = post(client, [ours, theirs, stopped], **choices, **{"decision-unknown-outcome": "retry"}).text
        assert outcomes(report) == {ours.id: expected, theirs.id: "refused", stopped.id: "refused"}
        assert "secret" not in report
    assert journal.pending() == [theirs, stopped]


def test_filters_take_dates_and_say_what_they_cannot_read(journal):
    day, client = f"{refund_of(journal, 'A').asked_at:%Y-%m-%d}", mounted(journal)
    doubt(journal)
    for query, count in {
        f"?since={day}&until={day}&reason=approval": "1 open question",
        "?until=2001-01-01": "0 open questions",
        "?tool=Refund": "2 open questions",
        "?search=%25": "0 open questions",
    }.items():
        assert f"<b>{count}</b>" in client.get(query).text
    refused = client.get("?since=3/4/2027&search=kept")
    assert refused.status_code == 400 and "countries differ" in refused.text
    assert 'value="3/4/2027"' in refused.text and 'value="kept"' in refused.text


@sqlite
def test_question_that_is_too_long_to_list_is_left_out(journal):
    short, long = refund_of(journal, "A"), approval(journal, call("refund", order_id="x" * 6000, amount=1))
    listed = mounted(journal).get("several?all=1").text
    assert f'name="q{short.id}"' in listed and f'name="q{long.id}"' not in listed and "too long" in listed


def test_card_of_a_fork_shows_what_the_user_has_written_in_the_originals_thread(journal):
    run(journal, thread_id="chat")
    journal.fork("run", 1, "fork")
    asked(journal, [Gateway().refund_tool(needs_approval=True)], REFUND, run_id="fork", prompt=None)
    run(journal, run_id="later", thread_id="chat", prompt="STOP, do not refund")
    with mounted(journal) as client:
        assert "STOP, do not refund" in client.get("").text


def test_answer_is_refused_if_the_user_has_written_since_the_question_was_shown(journal):
    question = refund_of(journal, "A", thread_id="chat")
    with mounted(journal) as client:

        def listed():
            page = client.get("several", params={"all": "1"}).text
            return re.search(rf'name="q{question.id}" value="([^"]+)"', page)[1]

        def confirm(version):
            form = {f"q{question.id}": version, "decision-approval": "approve"}
            return outcomes(client.post("answer-several", data=form, headers=OWN_PAGE).text)

        shown = listed()
        run(journal, run_id="later", thread_id="chat", prompt="STOP, do not refund")
        form = {"decision": "approve", "version": shown}
        alone = client.post("answer", params={"id": question.id}, data=form, headers=OWN_PAGE)

        assert (alone.status_code, "has written again" in alone.text) == (409, True)
        assert (confirm(shown), journal.pending()) == ({question.id: "refused"}, [question])
        assert confirm(listed()) == {question.id: "recorded"}
