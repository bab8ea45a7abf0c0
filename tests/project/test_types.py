"""What a user's type checker makes of the package."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.timeout(600)  # With an empty cache, mypy first has to read every dependency.
def test_mypy_infers_steps_and_outputs_and_refuses_bad_uses():
    """Like a user's mypy, this one does not check the package's own code. `make lint` does, with the stubs for it."""
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "tests/fixtures/typed_workflows.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
