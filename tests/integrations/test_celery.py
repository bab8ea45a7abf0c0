"""Real prefork workers on a real Redis. Its visibility timeout is left at an hour, so nothing here rests on it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import celery
import celery_shop
import psycopg
import pytest
import redis_server
import servers
from celery import Celery
from celery.result import AsyncResult
from celery_shop import lines
from redis import Redis
from world import PATIENCE, eventually, needs

from durable_agent import Agent, InvalidInputError, Journal, ModelError, RunConflictError
from durable_agent.integrations.celery import agent_task
from durable_agent.testing import ScriptedModel

# It talks to Redis whenever the collector runs: after the server has stopped, or inside the client's own lock.
del AsyncResult.__del__


class Shop:
    def __init__(self, broker, journal_url, folder, queue):
        self.settings, self.folder = [broker, journal_url, str(folder), queue], folder
        self.task, self.journal, self.workers = celery_shop.build(*self.settings), Journal(journal_url), []

    def hire(self, **env):
        with (self.folder / "log").open("a") as log:
            env = os.environ | env | {"SHOP": json.dumps(self.settings)}
            command = [sys.executable, celery_shop.__file__]
            self.workers.append(subprocess.Popen(command, env=env, stdout=log, stderr=log, start_new_session=True))

    def kill(self, worker):
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()
        self.workers.remove(worker)

    def effects(self, run_id):
        return lines(self.folder / "ledger").count(run_id)

    def reaches(self, run_id, status):
        eventually(lambda: any(run.run_id == run_id for run in self.journal.runs(status=status)))

    def send(self, run_id, prompt=None):
        """Deliver a message, and wait for what the task makes of it."""
        return self.task.delay(run_id, prompt).get(PATIENCE)


@contextmanager
def opened(*settings):
    shop = Shop(*settings)
    with shop.journal, shop.task.app:
        try:
            yield shop
        finally:
            for worker in list(shop.workers):
                shop.kill(worker)
            print(*lines(shop.folder / "log")[-60:], sep="\n")


@pytest.fixture(scope="module")
def broker():
    with redis_server.redis() as url:
        yield url


@pytest.fixture(scope="module")
def shop(broker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    with opened(broker, str(folder / "runs.db"), folder, "small") as shop:
        shop.hire()
        yield shop


def test_a_typed_answer_comes_back_as_json_and_a_second_delivery_replays_it(shop):
    expected = {"run_id": "plain", "status": "completed", "output": {"amount": "49.99"}}
    assert shop.task.start(run_id="plain", prompt="pay").get(PATIENCE) == expected
    assert shop.send("plain", "pay") == expected
    with pytest.raises(RunConflictError):
        shop.send("plain", "something else")
    assert shop.effects("plain") == 1
    assert "49.99" not in (shop.folder / "log").read_text()


def test_a_duplicate_of_a_live_run_and_the_next_run_of_its_thread_leave_it_alone(shop):
    shop.task.start(run_id="live", prompt="hold", thread_id="chat")
    eventually(lambda: shop.effects("live"))
    assert shop.send("live", "hold")["status"] == "running"
    assert shop.task.delay("next", "pay", thread_id="chat").get(PATIENCE)["status"] == "queued"
    (shop.folder / "live.open").touch()
    shop.reaches("next", "completed")
    assert (shop.journal.run("live").status, shop.effects("live"), shop.effects("next")) == ("completed", 1, 1)


def test_a_pause_is_not_retried_and_an_answer_from_another_process_continues_the_run(shop):
    assert [shop.send("asks", "approve")["status"] for _ in range(2)] == ["paused", "paused"]
    assert shop.effects("asks") == 0
    [question] = shop.journal.pending("asks")
    shop.journal.resolve(question.id, "approve")
    shop.reaches("asks", "completed")
    assert shop.effects("asks") == 1


def test_a_parked_run_frees_its_task_and_is_woken_by_its_time_or_its_result(shop):
    assert shop.send("waits", "wait")["status"] == "paused"
    assert shop.journal.deliver("waits", "settled")
    shop.send("naps", "nap")
    for run_id in ("waits", "naps"):
        shop.reaches(run_id, "completed")
        assert shop.effects(run_id) == 1


def test_a_late_outcome_continues_the_run(shop):
    assert shop.send("late", "overrun")["status"] == "paused"
    (shop.folder / "late.open").touch()
    shop.reaches("late", "completed")
    assert shop.effects("late") == 1


def test_only_a_passing_failure_is_retried(shop):
    with pytest.raises(ModelError, match="no reply"):
        shop.send("broken", "broken")
    with pytest.raises(ModelError, match="no reply"):
        shop.send("broken", "broken")
    assert shop.send("flaky", "flaky")["status"] == "queued"
    shop.reaches("flaky", "completed")
    assert (shop.effects("flaky"), lines(shop.folder / "broken")) == (1, ["asked"])


def test_a_death_in_mid_effect_pauses_and_a_run_that_keeps_killing_is_parked(shop):
    shop.task.delay("dies", "die")
    shop.task.delay("poison", "poison")
    shop.reaches("dies", "paused")
    shop.reaches("poison", "failed")
    with pytest.raises(Exception, match="Parked"):
        shop.send("poison", "poison")
    assert (shop.effects("dies"), shop.effects("poison"), len(lines(shop.folder / "poison"))) == (1, 1, 5)


def test_a_soft_time_limit_spares_the_effect_in_flight_and_uses_up_an_attempt(shop):
    hasty = shop.task.app.tasks["durable_agent.hasty"]
    hasty.start(run_id="endless", prompt="endless")
    assert hasty.start(run_id="slow", prompt="slow").get(PATIENCE)["status"] == "queued"
    shop.reaches("slow", "completed")
    assert (shop.effects("slow"), shop.journal.pending("slow")) == (1, [])
    eventually(lambda: (run := shop.journal.run("endless")).status == "failed" and not run.due_at)
    assert "soft time limit" in shop.journal.run("endless").error


def test_a_lost_message_is_replaced_and_a_waiting_one_is_not(broker, tmp_path):
    with opened(broker, str(tmp_path / "runs.db"), tmp_path, "unserved") as shop, Redis.from_url(broker) as redis:
        shop.task.start(run_id="lost", prompt="pay")
        redis.delete("unserved")
        shop.hire(SHOP_QUEUE="elsewhere")
        eventually(lambda: redis.llen("unserved"))
        shop.task.start(run_id="waiting", prompt="pay")
        time.sleep(2.5)
        assert redis.llen("unserved") == 2


def test_tenants_take_turns_at_being_sent_again(broker, tmp_path):
    with opened(broker, str(tmp_path / "runs.db"), tmp_path, "turns") as shop, Redis.from_url(broker) as redis:
        for number in range(250):
            shop.task.start(run_id=f"huge-{number}", prompt="pay", tenant="huge")
        shop.task.start(run_id="small", prompt="pay", tenant="small")
        redis.delete("turns")
        shop.hire(SHOP_QUEUE="elsewhere")
        eventually(lambda: redis.llen("turns") >= 200)
        sent = [json.loads(message)["headers"]["kwargsrepr"] for message in redis.lrange("turns", 0, -1)]
    assert (len(sent), sum("small" in keywords for keywords in sent)) == (200, 1)


def test_a_task_that_would_be_unsafe_is_refused(tmp_path):
    app, journal = Celery(set_as_current=False), tmp_path / "runs.db"
    agent = Agent(name="shop", model=ScriptedModel([]))
    with pytest.raises(InvalidInputError, match="with a name"):
        agent_task(app, Agent(model=ScriptedModel([])), journal=journal)
    with pytest.raises(InvalidInputError, match="acks_late"):
        agent_task(app, agent, journal=journal, acks_late=False)
    agent_task(app, agent, journal=journal)
    with pytest.raises(InvalidInputError, match="already"):
        agent_task(app, agent, journal=journal)


def test_two_workers_finish_200_runs_with_one_effect_each_through_kills_and_a_database_restart(broker, tmp_path):
    needs(servers.postgres_programs(), "PostgreSQL is not installed")
    run_ids = [f"order-{number:03}" for number in range(200)]
    with ExitStack() as stack:
        postgres = stack.enter_context(servers.postgres())
        shop = stack.enter_context(opened(broker, postgres.url, tmp_path, "chaos"))

        def kill_a_child():
            pid = shop.workers[0].pid
            os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0]), signal.SIGKILL)

        def replace_a_worker():
            shop.kill(shop.workers[0])
            shop.hire()

        for run_id in run_ids:
            shop.task.start(run_id=run_id, prompt="refund")
        shop.hire()
        shop.hire()
        mishaps = [kill_a_child, postgres.restart, kill_a_child, replace_a_worker, kill_a_child, replace_a_worker]
        for number, mishap in enumerate(mishaps, 1):
            eventually(lambda: len(lines(tmp_path / "ledger")) >= 25 * number)  # noqa: B023
            mishap()
        eventually(lambda: time.sleep(0.2) or len(shop.journal.runs(status="completed", limit=None)) == 200)

        assert sorted(lines(tmp_path / "ledger")) == run_ids
        assert shop.journal.pending() == []
        with psycopg.connect(postgres.url) as db:
            [(crashes,)] = db.execute("SELECT count(*) FROM durable_agent.entries WHERE kind = 'crashed'")
        print(f"{crashes} runs were cut off")
        assert crashes, "no mishap hit a run"

        # This run is in the broker alone, so only Celery's retry can save it.
        postgres.stop()
        result = shop.task.delay("unjournaled", "refund")
        eventually(lambda: result.state == "RETRY")
        postgres.start()
        assert (result.get(PATIENCE)["status"], shop.effects("unjournaled")) == ("completed", 1)


TASK_FACTORY = """
from durable_agent import Agent
from durable_agent.integrations.celery import agent_task
from durable_agent.testing import ScriptedModel

def register(app, journal):
    return agent_task(app, Agent(name="support", model=ScriptedModel(["Refunded."])), journal=journal)
"""
SPAWNING_APP = """
import sys, billiard, factory
from celery import Celery

billiard.set_start_method("spawn", force=True)  # The default on macOS.
app = Celery(broker={broker!r})
app.conf.task_default_queue = {queue!r}
factory.register(app, "runs.db")
if __name__ == "__main__":
    app.worker_main(sys.argv[1:])
"""


@pytest.mark.skipif(celery.VERSION < (5, 7), reason="Celery's own tracer fails in a spawned child before 5.7")
@pytest.mark.parametrize("program", [["-m", "celery", "-A", "support"], ["support.py"]], ids=["module", "script"])
def test_task_runs_in_a_pool_that_spawns_its_children(broker, tmp_path, program):
    (tmp_path / "factory.py").write_text(TASK_FACTORY)
    (tmp_path / "support.py").write_text(SPAWNING_APP.format(broker=broker, queue=tmp_path.name))
    command = [sys.executable, *program, "worker", "--concurrency=1", "--without-mingle", "--without-gossip"]
    with Journal(tmp_path / "runs.db") as journal, Celery(broker=broker, set_as_current=False) as app:
        app.send_task("durable_agent.support", ["refund", "Refund it."], queue=tmp_path.name)
        with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as worker:
            try:
                eventually(lambda: journal.runs(status="completed"))
            finally:
                os.killpg(worker.pid, signal.SIGKILL)


def test_run_that_an_old_worker_cannot_continue_is_offered_until_a_new_one_takes_it(broker, tmp_path):
    with opened(broker, str(tmp_path / "runs.db"), tmp_path, "rolling") as shop:
        shop.task.apply(("asks", "approve"))
        shop.hire(SHOP_IS_OLD="1")
        shop.journal.resolve(shop.journal.pending("asks")[0].id, "approve")
        shop.reaches("asks", "failed")
        shop.kill(shop.workers[0])
        shop.hire()
        shop.reaches("asks", "completed")
        assert shop.effects("asks") == 1
