import base64
from pathlib import Path

import pytest
from openai.types.chat import ChatCompletionMessage
from provider import Provider, says
from world import REFUND, Gateway, Listener, run

from durable_agent import Attachment, ImageUrl, InvalidInputError, Limits, ModelError, OpenAIChat, RunConflictError

CALL = {"id": "c1", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
HISTORY = [
    {"role": "user", "content": "Earlier."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "RF-0"},
]


def test_attachments_reach_the_model_on_a_resume_that_no_longer_has_the_files(journal, tmp_path):
    files = {"a.PNG": b"png", "b.pdf": b"pdf", "c.csv": "\ufeffé,1".encode()}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    prompt = ["Look.", "", *(tmp_path / name for name in files), ImageUrl("https://example.com/d.png")]
    with pytest.raises(ModelError):
        run(journal, [], ModelError("Down."), prompt=prompt)
    for name in files:
        (tmp_path / name).unlink()

    run(journal, model=(model := Listener(["ok"])), prompt=None)
    assert model.heard("user")[0] == [
        {"type": "text", "text": "Look."},
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}},
        {"type": "file", "file": {"filename": "b.pdf", "file_data": "data:application/pdf;base64,cGRm"}},
        {"type": "text", "text": "File c.csv:\né,1"},
        {"type": "image_url", "image_url": {"url": "https://example.com/d.png"}},
    ]


@pytest.mark.parametrize("kind", ["Text/Plain", "application/json; charset=utf-8", "image/svg+xml", "application/yaml"])
def test_text_formats_are_sent_as_text(journal, kind):
    [part] = run(journal, prompt=[Attachment(b"x", kind, "f")]).messages[0]["content"]
    assert part == {"type": "text", "text": "File f:\nx"}


@pytest.mark.only_on("sqlite")
def test_source_and_configuration_files_are_sent_as_text(journal, tmp_path):
    names = ["a.sql", "a.TOML", "a.sh", "a.ts", "a.rs", "a.go", "a.jsonl", "a.ini", "a.ipynb", "Dockerfile"]
    for name in names:
        (tmp_path / name).write_text("x")
    kinds = ["application/sql", "application/toml", "application/x-sh", "application/x-ndjson"]
    prompt = [*(tmp_path / name for name in names), *(Attachment(b"x", kind) for kind in kinds)]
    with Provider(says("done")) as provider:
        run(journal, prompt=prompt, model=OpenAIChat("m", base_url=provider.url))
    [sent] = provider.requests[0].body["messages"]
    assert sent["content"] == [{"type": "text", "text": f"File {name}:\nx"} for name in names + kinds]


def test_another_image_is_another_prompt(journal):
    for _ in range(2):
        run(journal, prompt=["Look.", Attachment(b"1", "image/png")])
    with pytest.raises(RunConflictError):
        run(journal, prompt=["Look.", Attachment(b"2", "image/png")])


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (list, "prompt"),
        (lambda: [""], "not blank"),
        (lambda: [Attachment(b"", "text/plain", "a.txt")], "'a.txt' is empty"),
        (lambda: [b"png"], "an Attachment"),
        (lambda: [{"type": "text"}], "content part"),
        (lambda: [Path("absent.png")], "cannot be read"),
        (lambda: [Path("README")], "media_type"),
        (lambda: [ImageUrl("photo.png")], "Attachment.from_path"),
        (lambda: [Attachment("é".encode("cp1252"), "text/plain", "a.txt")], "Save it as UTF-8"),
        (lambda: [Attachment(bytes(50_000_001), "image/png")], "the limit is 50,000,000"),
    ],
)
def test_bad_prompt_is_refused_before_anything_is_written(journal, make, cause):
    with pytest.raises(InvalidInputError, match=cause):
        run(journal, prompt=make())
    assert journal.runs() == []


def test_history_starts_a_thread_once_and_its_calls_never_run(journal):
    gateway, model = Gateway(), Listener(["ok"])
    said = ChatCompletionMessage(role="assistant", content="Paid.", tool_calls=[])
    history = [*HISTORY, said, said.model_dump()]
    run(journal, [gateway.refund_tool()], thread_id="chat", history=history)
    run(journal, run_id="next", thread_id="chat", model=model)

    paid = {"role": "assistant", "content": "Paid."}
    assert model.requests[0].messages[:6] == [*HISTORY, paid, {"role": "user", "content": "[No message.]"}, paid]
    assert gateway.ledger == []
    with pytest.raises(InvalidInputError, match="first run"):
        run(journal, run_id="third", thread_id="chat", history=HISTORY)


@pytest.mark.parametrize(
    "history",
    [
        "Hello.",
        ["Hello."],
        HISTORY[:2],
        HISTORY[2:],
        [{"role": "user"}],
        [{"role": "user", "content": ["Hello."]}],
        [{"role": "assistant", "tool_calls": 5}],
    ],
)
def test_history_that_a_provider_would_refuse_is_refused_first(journal, history):
    with pytest.raises(InvalidInputError, match="history"):
        run(journal, history=history)
    assert journal.runs() == []


@pytest.mark.only_on("sqlite")
@pytest.mark.plain_journal
def test_erase_leaves_no_attachment_or_history_on_disk_or_in_a_later_digest(journal, tmp_path):
    secrets = [b"secret-file", base64.b64encode(b"secret-image"), b"secret-history"]

    def on_disk():
        data = b"".join(path.read_bytes() for path in tmp_path.glob("runs.db*") if path.is_file())
        return [secret in data for secret in secrets]

    prompt = [Attachment(b"secret-file", "text/plain"), Attachment(b"secret-image", "image/png")]
    run(journal, thread_id="chat", prompt=prompt, history=[{"role": "user", "content": "secret-history"}])
    model = Listener(["ok"])
    run(journal, run_id="second", thread_id="chat", model=model, limits=Limits(max_context_tokens=500))
    assert "left out" in model.heard("user")[0]
    assert "secret-history" in model.heard("user")[0]
    assert all(on_disk())

    journal.erase("run")
    run(journal, run_id="third", thread_id="chat", model=model)
    assert "secret" not in str(model.requests[-1].messages)
    assert not any(on_disk())


@pytest.mark.parametrize("is_async", [False, True])
def test_instructions_are_made_from_the_context_once_and_not_for_a_replay(journal, is_async):
    made, model = [], Listener([REFUND, "ok"])

    def now(ctx):
        made.append(ctx.run_id)
        return f"{ctx.tenant} {ctx.deps} {ctx.metadata['plan']}"

    async def later(ctx):
        return now(ctx)

    for _ in range(2):
        context = {"tenant": "acme", "deps": "bank", "metadata": {"plan": "gold"}}
        run(journal, [Gateway().refund_tool()], model=model, instructions=later if is_async else now, **context)
    assert model.heard("system") == ["acme bank gold"]
    assert made == ["run"]


def test_instructions_that_are_no_text_fail_the_run_until_they_are_mended(journal):
    with pytest.raises(InvalidInputError, match="instructions function"):
        run(journal, instructions=lambda ctx: 5)
    assert run(journal, instructions=lambda ctx: None).output == "done"
