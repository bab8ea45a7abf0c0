"""Install a built wheel and a git URL, each in a new venv outside the checkout, and use them as a user would."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
PACKAGED = {"durable_agent": "durable_agent", "migrations": "durable_agent/migrations"}

APP = '''
from durable_agent import Agent, ApprovalRequiredError, tool
from durable_agent.testing import ScriptedModel, call

@tool(needs_approval=True)
def pay(amount: int) -> str:
    """Pay."""
    with open("ledger", "a") as ledger:
        print(amount, file=ledger)
    return "paid"

agent = Agent(name="payer", model=ScriptedModel([call("pay", amount=5), "Paid."]), tools=[pay])

if __name__ == "__main__":
    try:
        agent.run_sync(run_id="pay-1", journal="runs.db", prompt="Pay 5.")
    except ApprovalRequiredError as paused:
        print(paused.pending[0].id)
'''


def run(*command: str | Path, cwd: Path) -> str:
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, text=True, capture_output=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"{what}: expected {wanted!r}, found {found!r}")


def check(requirement: str, home: Path) -> None:
    home.mkdir()
    python = home / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=home)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement, cwd=home)

    [site] = home.glob("venv/lib/python*/site-packages")
    for source, target in PACKAGED.items():
        files = run("git", "ls-files", cwd=ROOT / source).splitlines()
        expect(f"Files of {source}/ left out", [name for name in files if not (site / target / name).exists()], [])

    def cli(*args: str) -> str:
        return run(home / "venv/bin/durable-agent", *args, "--journal", "runs.db", cwd=home)

    (home / "app.py").write_text(APP)
    question = run(python, "app.py", cwd=home)
    cli("resolve", question, "approve")
    expect("The answer", cli("resume", "pay-1", "--app", "app:agent"), "Paid.")
    expect("The ledger", (home / "ledger").read_text(), "5\n")
    expect("The runs", [found["status"] for found in json.loads(cli("runs", "--json"))], ["completed"])
    timeline = " ".join(cli("show", "pay-1").split())
    expect("The timeline shows the call", 'pay {"amount":5} -> paid' in timeline, True)
    print(f"ok: {requirement}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # `build` makes the wheel from the sdist, so this checks the sdist too.
        run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
        [wheel] = folder.glob("*.whl")
        check(str(wheel), folder / "wheel")
        check(f"git+{ROOT.as_uri()}", folder / "git")
