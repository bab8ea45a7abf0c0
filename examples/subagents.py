"""Two sub-agents are both told to pay employee E-2, and the process is killed between them. E-2 is paid once.

python examples/subagents.py    scripted models; needs no API key
"""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from durable_agent import Agent, Journal, ModelRequest, ToolCall, tool
from durable_agent.testing import ScriptedModel, call

SALARIES = {"E-1": 3000, "E-2": 3200, "E-3": 2800}
BANK = Path("bank.txt")


@tool(idempotency_key="employee", idempotency_window="run")
def pay_salary(employee: str) -> str:
    """Pay an employee this month's salary."""
    with BANK.open("a") as bank:
        print(f"{employee} ${SALARIES[employee]}", file=bank)
    print(f"  {employee} is paid", flush=True)
    return "sent"


def department(name: str, *employees: str) -> Agent[str]:
    def reply(request: ModelRequest) -> list[ToolCall] | str:
        if name == "support" and "--die" in sys.argv:
            os.kill(os.getpid(), signal.SIGKILL)
        return "All paid." if request.step else [call("pay_salary", employee=employee) for employee in employees]

    return Agent(name=name, model=ScriptedModel(reply), tools=[pay_salary])


payroll = Agent(
    name="payroll",
    model=ScriptedModel(
        [call("sales", prompt="Pay E-1 and E-2."), call("support", prompt="Pay E-2 and E-3."), "June is paid."]
    ),
    tools=[department("sales", "E-1", "E-2").as_tool(), department("support", "E-2", "E-3").as_tool()],
)


def run_payroll() -> None:
    print(payroll.run_sync(journal="runs.db", run_id="payroll-june", prompt="Run June's payroll.").output)


def main() -> None:
    script = Path(__file__).resolve()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        print("The first process:", flush=True)
        first = subprocess.run([sys.executable, script, "--die"], check=False)
        print(f"  killed by {signal.Signals(-first.returncode).name}\nThe same call again:")
        run_payroll()
        with Journal("runs.db") as journal:
            for run in reversed(journal.runs()):
                print(f"{run.run_id:24} {run.status}  parent: {run.parent_run_id or 'none'}")
        print("Bank:", ", ".join(BANK.read_text().splitlines()))


if __name__ == "__main__":
    run_payroll() if "--die" in sys.argv else main()
