"""`fork`, and what the other commands say about forks."""

import json
import re

from test_cli import cli, ledger, paste  # noqa: F401

# ruff: noqa: F811


def test_fork_prints_its_next_step_which_pays_nothing_twice(cli, ledger):
    cli("run", "5", "--app", "shop:agent", "--id", "pay-1")
    assert "positions that work: 1, 3" in cli("fork", "pay-1", 2, "again", code=2).stderr
    paste(cli, cli("fork", "pay-1", 1, "again").stdout, "resume", code=3)
    assert len(ledger()) == 1

    assert json.loads(cli("fork", "pay-1", 1, "again", "--json").stdout)["run"]["status"] == "paused"
    assert "already names other work" in cli("fork", "pay-1", 3, "again", code=5).stderr
    assert re.search(r"fork of +pay-1", cli("show", "again").stdout)
    assert re.search(r"FORK +STATUS.*\nagain +paused +1", cli("show", "pay-1").stdout)
    assert "FORK OF" in cli("runs").stdout
    [fork] = json.loads(cli("export", "pay-1").stdout)["forks"]
    assert (fork["run_id"], fork["forked_from"], fork["forked_at"]) == ("again", "pay-1", 1)
    assert "Forks among them: 1" in cli("erase", "pay-1", "--dry-run").stdout
