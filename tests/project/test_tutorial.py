"""A reader who types the tutorial's commands sees what the tutorial shows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from world import needs

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()
SESSION = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL))
STEPS = re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", SESSION, re.MULTILINE)


def test_commands_print_what_the_tutorial_shows(tmp_path):
    needs(shutil.which("sqlite3"), "The sqlite3 program is not installed")
    (tmp_path / "shop.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = "exec 2>&1\n" + "printf '\\0'\n".join(f"{command}\n" for command, _ in STEPS)
    printed = subprocess.run(["bash", "-c", script], cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True).stdout

    for (command, shown), actual in zip(STEPS, printed.split("\0"), strict=True):
        # A line of three dots stands for any number of lines.
        pattern = ".*".join(re.escape(part) for part in shown.split("...\n"))
        assert re.fullmatch(pattern, actual, re.DOTALL), f"{command}\n{actual}"
    assert (tmp_path / "bank.txt").read_text() == "refund A1 4999\n"
