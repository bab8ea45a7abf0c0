import json
import re
import subprocess
import sys
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel, field_validator
from world import REFUND, Gateway, Listener, run

from durable_agent import Agent, InvalidInputError, ModelError
from durable_agent.testing import ScriptedModel

pytestmark = pytest.mark.only_on("sqlite")  # The database has no bearing on the parsing of answers.


class Receipt(BaseModel):
    amount: Decimal


@dataclass
class Fee:
    amount: Decimal


@dataclass
class Refusal:
    why: str


@pytest.mark.parametrize(
    ("kind", "answer", "value"),
    [
        (Receipt, '{"amount": 49.99}', Receipt(amount="49.99")),
        (Receipt, '{"amount": 12345678901234567.89}', Receipt(amount="12345678901234567.89")),
        (Receipt, 'Here:\r\n```JSON\r\n{"amount": "1"}\r\n```\r\nBye.', Receipt(amount=1)),
        (Receipt | Refusal, '{"why": "Late."}', Refusal("Late.")),
        (list[int], " [1, 2]\n", [1, 2]),
        (Literal["yes", "no"], "yes", "yes"),
        (list[Fee], '[{"amount": 0.12345678901234567891}]', [Fee(Decimal("0.12345678901234567891"))]),
        (bool, "false", False),
        (int | None, "null", None),
    ],
)
def test_answer_has_its_type_live_and_replayed(journal, kind, answer, value):
    seen = []
    first = run(journal, [], answer, output_type=kind, on_event=seen.append)
    assert run(journal, output_type=kind, on_event=seen.append) == first
    outputs = [first.output, *(event.output for event in seen if event.type == "completed")]
    assert [(type(output), output) for output in outputs] == [(type(value), value)] * 3


@pytest.mark.anyio
async def test_streamed_answer_has_its_type(journal):
    agent = Agent(model=ScriptedModel(["no", '{"amount": "1.10"}']), output_type=Receipt)
    seen = [event async for event in agent.stream(run_id="run", journal=journal, prompt="Go.")]
    assert [event.final for event in seen if event.type == "reply"] == [False, True]
    assert seen[-1].output == Receipt(amount="1.10")
    assert json.loads(seen[-1].to_json())["output"] == {"amount": "1.10"}


def test_invalid_answers_go_back_three_times_and_a_resume_has_more_tries(journal):
    gateway, model = Gateway(), Listener([REFUND, "", "{}", '{"amount": "x"}', '{"amount": 80}'])
    settings = {"model": model, "output_type": Receipt}
    with pytest.raises(ModelError, match="last 3 answers"):
        run(journal, [gateway.refund_tool()], **settings)
    assert len(model.requests) == 4

    assert run(journal, [gateway.refund_tool()], **settings).output == Receipt(amount=80)
    assert '"amount"' in model.heard("system")[0]
    assert "amount" in model.heard("user")[-1]
    assert len(gateway.ledger) == 1


def test_listening_does_not_validate_the_answer_again(journal):
    unused = {1}

    class Ticket(BaseModel):
        number: int

        @field_validator("number")
        @classmethod
        def take(cls, number):
            unused.remove(number)
            return number

    assert run(journal, [], '{"number": 1}', output_type=Ticket, on_event=lambda _: None).output.number == 1


def test_replay_with_another_type_says_so_and_the_text_is_still_there(journal):
    run(journal, [], "[1]", output_type=list[int])
    with pytest.raises(InvalidInputError, match="does not fit this output_type"):
        run(journal, output_type=Receipt)
    assert run(journal).output == "[1]"


@pytest.mark.parametrize("kind", [5, "Receipt", Gateway, [Receipt, Refusal]])
def test_what_is_no_json_type_is_refused(kind):
    with pytest.raises(InvalidInputError, match="output_type must be"):
        Agent(model=ScriptedModel([]), output_type=kind)


TYPED = """
from pydantic import BaseModel
from durable_agent import Agent, run_durable, run_durable_sync

class A(BaseModel): ...
class B(BaseModel): ...

async def main() -> None:
    reveal_type(Agent(model="m").run_sync(run_id="r", journal="j"))
    reveal_type(await run_durable(model="m", run_id="r", journal="j"))
    reveal_type(await Agent(model="m", output_type=A).run(run_id="r", journal="j"))
    reveal_type(await run_durable(model="m", output_type=A, run_id="r", journal="j"))
    reveal_type(run_durable_sync(model="m", output_type=list[int], run_id="r", journal="j"))
    reveal_type(run_durable_sync(model="m", output_type=A | B, run_id="r", journal="j"))
    reveal_type(Agent(model="m", output_type=A | None).run_sync(run_id="r", journal="j"))
"""

# A user sees no errors from inside an installed package. The big libraries take long to read and play no part here.
AS_A_USER = """
[mypy]
strict = True
follow_imports = silent
cache_dir = /dev/null
[mypy-alembic.*,genai_prices.*,openai.*,opentelemetry.*,psycopg.*,rich.*,sqlalchemy.*]
follow_imports = skip
"""


def test_mypy_infers_the_output_type(tmp_path):
    (tmp_path / "typed_use.py").write_text(TYPED)
    (tmp_path / "mypy.ini").write_text(AS_A_USER)
    command = [sys.executable, "-m", "mypy", "--config-file", tmp_path / "mypy.ini", tmp_path / "typed_use.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    found = re.findall(r'RunResult\[(.*)\]"', re.sub(r"\w+\.", "", done.stdout))
    assert found == ["str", "str", "A", "A", "list[int]", "A | B", "A | None"]
