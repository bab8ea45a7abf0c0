"""The places that a program runs in: containers, servers that fork or use greenlets, and plain blocking code."""

import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import httpx2
import pytest
from packaging.version import Version
from processes import in_child, output_of
from provider import Provider, says
from world import PATIENCE, Gate, eventually, needs, run

from durable_agent import Journal, JournalError, RunPausedError, run_tool_sync, tool
from durable_agent.testing import call


def python(code, *args):
    """A new interpreter that has imported nothing yet."""
    command = [sys.executable, "-W", "ignore:This process:DeprecationWarning", "-c", code, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE)


def test_import_on_windows_points_to_wsl():
    done = python("import sys; sys.platform = 'win32'; sys.modules['fcntl'] = None; import durable_agent")
    assert "WSL" in done.stderr.splitlines()[-1]


def try_to_pay(journal):
    paid = []

    def pay():
        paid.append(1)

    try:
        run(journal, [pay], call("pay"))
    except JournalError as error:
        print(error)
    print("paid", len(paid))


def try_to_read(journal):
    with pytest.raises(JournalError) as raised:
        Journal(journal, create=False)
    print(raised.value)


@pytest.fixture
def container(tmp_path):
    """Runs a function on `app/runs.db` after some mount commands, whose effect no other process sees."""
    unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    can_mount = False
    with suppress(FileNotFoundError):
        can_mount = not subprocess.run(
            [*unshare, "mount", "--bind", tmp_path, tmp_path], capture_output=True
        ).returncode
    needs(can_mount, "unshare cannot make a mount namespace here")
    for folder in ("the host", "app"):
        (tmp_path / folder).mkdir()

    def launch(mounts, function):
        launcher = [*unshare, "sh", "-ec", f'(cd "$0"; {mounts}); exec "$@"', tmp_path]
        return output_of(function, tmp_path / "app" / "runs.db", launcher=launcher)

    return launch


MOUNT_FILE = "touch 'the host/runs.db' app/runs.db; mount --bind 'the host/runs.db' app/runs.db"
MOUNT_FOLDER = "mount --bind 'the host' app"


@pytest.mark.parametrize("used", [False, True])
def test_journal_that_is_mounted_without_its_folder_is_refused(container, tmp_path, used):
    if used:
        Journal(tmp_path / "the host" / "runs.db").close()
    refusal, paid = container(MOUNT_FILE, try_to_pay).splitlines()
    assert ("Mount its folder" in refusal, paid) == (True, "paid 0")
    assert "Mount its folder" in container(MOUNT_FILE, try_to_read)
    assert os.listdir(tmp_path / "app") == ["runs.db"]


@pytest.mark.parametrize(
    "mounts",
    [
        pytest.param(MOUNT_FOLDER, id="folder"),
        pytest.param(f"{MOUNT_FILE}; {MOUNT_FOLDER}", id="folder over a mounted file"),
        pytest.param("mkdir v; mount -t tmpfs none v; ln -s ../v/runs.db app/runs.db", id="symlink into a volume"),
        # With its layers on two file systems, overlayfs gives a file another device number than its folder.
        pytest.param(
            "mkdir v; mount -t tmpfs none v; mkdir v/up v/work; touch 'the host/runs.db'; "
            "mount -t overlay -o 'lowerdir=the host,upperdir=v/up,workdir=v/work' none app",
            id="overlayfs",
        ),
    ],
)
def test_journal_that_shares_a_mount_with_its_folder_is_used(container, mounts):
    assert container(mounts, try_to_pay) == "paid 1"


UNDER_GEVENT = """
import sys
import gevent.monkey
from durable_agent import DurableAgentError, run_tool_sync

gevent.monkey.patch_all()  # After the import, as in gunicorn with --preload.

def pay():
    print("paid")

def request(n):
    try:
        run_tool_sync(pay, {}, run_id=str(n), journal=sys.argv[1])
    except DurableAgentError as error:
        print(error)

gevent.joinall([gevent.spawn(request, n) for n in range(3)], timeout=2)
"""


def test_blocking_call_under_gevent_is_refused_before_anything_is_written(tmp_path):
    done = python(UNDER_GEVENT, tmp_path / "runs.db")
    assert ["--worker-class gthread" in line for line in done.stdout.splitlines()] == [True] * 3
    assert (done.stderr, os.listdir(tmp_path)) == ("", [])


def pay_through_one_client(journal, url, how):
    client = httpx2.AsyncClient(trust_env=False, timeout=5)

    async def pay(n: int) -> int:
        return (await client.post(url, json={"n": n})).status_code

    def request(n):
        try:
            return run_tool_sync(pay, {"n": n}, run_id=f"pay-{n}", journal=journal).result
        except RunPausedError:
            return "in doubt"

    def in_new_thread(n):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(request, n).result()

    def after_a_lull(n):
        eventually(lambda: threading.active_count() == 1)
        return request(n)

    def inside_a_sync_tool(n):
        return run_tool_sync(tool(request), {"n": n}, run_id=f"outer-{n}", journal=journal).result

    def in_forked_child(n):
        if not (pid := os.fork()):
            os._exit(200 if request(n) == 200 else 1)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    if how == "threads at once":
        with ThreadPoolExecutor(4) as pool:
            return [request(0), *pool.map(request, range(1, 4))]
    other = {
        "one thread": request,
        "new threads": in_new_thread,
        "lull": after_a_lull,
        "nested": inside_a_sync_tool,
        "fork": in_forked_child,
    }[how]
    return [request(0), other(1), request(2), other(3)]


@pytest.mark.parametrize("how", ["one thread", "new threads", "threads at once", "lull", "nested", "fork"])
def test_async_client_that_outlives_a_blocking_call_serves_the_next(tmp_path, how):
    with Provider(says("paid")) as gateway:
        assert in_child(pay_through_one_client, tmp_path / "runs.db", gateway.url, how) == [200] * 4
    assert sorted(request.body["n"] for request in gateway.requests) == [0, 1, 2, 3]


def nest_blocking_calls(journal, how):
    def innermost() -> str:
        return "paid"

    def middle() -> str:
        return run_tool_sync(innermost, {}, run_id="innermost", journal=journal).result

    def call_middle():
        return run_tool_sync(middle, {}, run_id="middle", journal=journal).result

    async def outer() -> str:
        if how == "directly":
            return call_middle()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call_middle).result()

    return run_tool_sync(outer, {}, run_id="outer", journal=journal).result


@pytest.mark.parametrize("how", ["directly", "through a thread"])
def test_async_tool_may_block_on_an_inner_run(tmp_path, how):
    assert in_child(nest_blocking_calls, tmp_path / "runs.db", how) == "paid"


def interrupt_one_of_two_callers(journal):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gate, paid = Gate(), []

    def pay(n: int):
        signal.raise_signal(signal.SIGINT)  # It goes to this thread, and so does not wake the main one.
        time.sleep(0.5)
        paid.append(n)

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(run, journal, [tool(lambda: gate(), name="hold")], call("hold"), run_id="other")
        gate.wait_until_reached()
        with pytest.raises(KeyboardInterrupt):
            run(journal, [pay], call("pay", n=1), call("pay", n=2))
        gate.open()
        return paid, other.result().output


def test_ctrl_c_stops_only_the_main_threads_run(tmp_path):
    assert in_child(interrupt_one_of_two_callers, tmp_path / "runs.db") == ([1], "done")


def leave_a_task_running(journal):
    tasks, beats = [], []

    async def heartbeat():
        try:
            while True:
                beats.append(await asyncio.sleep(0.01))
        finally:
            print("cleaned up")

    async def connect():
        tasks.append(asyncio.create_task(heartbeat()))
        asyncio.get_running_loop().call_soon(sys.exit)

    print(run(journal, [connect], call("connect")).output)
    eventually(lambda: len(beats) > 250)


def test_task_that_a_tool_leaves_behind_runs_until_the_program_ends(tmp_path):
    assert output_of(leave_a_task_running, tmp_path / "runs.db").splitlines() == ["done", "cleaned up"]


FORK_IN_AN_IMPORT = """
import os, signal, sys, threading, time
from durable_agent import run_durable_sync

folder, url, module = sys.argv[1:]
os.environ["OPENAI_BASE_URL"] = url
importing = threading.Event()

def hold_up(event, args):
    if event == "import" and args[0].startswith(module + ".") and not importing.is_set():
        importing.set()
        time.sleep(0.3)

def serve(name):
    return run_durable_sync(run_id=name, journal=f"sqlite:///{folder}/runs.db", model="m", prompt="Hi.")

sys.addaudithook(hold_up)
first = threading.Thread(target=serve, args=["parent"])
first.start()
assert importing.wait(20)
if not os.fork():
    signal.alarm(20)
    print(serve("child").output, flush=True)
    os._exit(0)
os.wait()
first.join()
"""


@pytest.mark.parametrize("module", ["anyio", "sqlalchemy", "openai"])
def test_child_that_is_forked_during_another_threads_first_run_can_run(tmp_path, module):
    if module == "anyio" and Version(version("anyio")) < Version("4.15"):
        pytest.skip("An older anyio is imported whole before the run, so there is no import to fork in.")
    with Provider(says("Hello")) as provider:
        done = python(FORK_IN_AN_IMPORT, tmp_path, provider.url, module)
    assert (done.stdout, done.stderr) == ("Hello\n", "")


FORK_IN_AN_EXECUTORS_LOAD = """
import asyncio, functools, os, signal, ssl, sys, threading, time
from durable_agent import run_tool_sync

folder, what = sys.argv[1:]
began, ended = threading.Event(), threading.Event()

def slowly(*_):
    began.set()
    time.sleep(0.3)
    ended.set()

class Client:
    platform = functools.cached_property(slowly)

ssl.SSLContext.load_default_certs = slowly

async def pay():
    await asyncio.to_thread(ssl.create_default_context if what == "certificates" else lambda: Client().platform)

first = threading.Thread(target=lambda: run_tool_sync(pay, {}, run_id="parent", journal=f"{folder}/runs.db"))
first.start()
assert began.wait(20)
if not os.fork():
    signal.alarm(20)
    # OpenSSL cannot be paused with a lock held, so the child checks that the fork came after the loading.
    assert what != "certificates" or ended.is_set()
    print(run_tool_sync(pay, {}, run_id="child", journal=f"{folder}/runs.db").category, flush=True)
    os._exit(0)
os.wait()
first.join()
"""


@pytest.mark.parametrize("what", ["certificates", "cached property"])
def test_child_that_is_forked_while_a_library_loads_in_an_executor_can_run(tmp_path, what):
    done = python(FORK_IN_AN_EXECUTORS_LOAD, tmp_path, what)
    assert (done.stdout, done.stderr) == ("ok\n", "")


FORKS_AS_IT_IS_IMPORTED = """
import os, time
from durable_agent import run_tool_sync

def fork() -> float:
    began = time.monotonic()
    if not os.fork():
        os._exit(0)
    os.wait()
    return time.monotonic() - began

print(run_tool_sync(fork, {}, run_id="run", journal=__file__ + ".db").result)
"""


def test_fork_does_not_wait_for_a_program_that_runs_inside_its_own_import(tmp_path):
    Path(tmp_path, "job.py").write_text(FORKS_AS_IT_IS_IMPORTED)
    assert float(python("import sys; sys.path.append(sys.argv[1]); import job", tmp_path).stdout) < 5
