"""Real processes for tests, forked from a server that has done the imports."""

import inspect
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from world import PATIENCE, Process, context


def _report(pipe, function, args):
    try:
        pipe.send((function(*args), None))
    except Exception as error:
        pipe.send((None, error))
        raise


class Child:
    """A module's function, running in another process. It is killed at the end of its `with` block."""

    def __init__(self, function, *args):
        self._answer, theirs = context.Pipe(duplex=False)
        self._process = Process(target=_report, args=(theirs, function, args))
        self._process.start()
        theirs.close()

    def result(self, patience=PATIENCE):
        assert self._answer.poll(patience), "the child hangs"
        value, error = self._answer.recv()
        if error:
            raise error
        return value

    def signal(self, number):
        os.kill(self._process.pid, number)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()
        self._answer.close()


def in_child(function, *args):
    with Child(function, *args) as child:
        return child.result()


def _after(barrier, function, args):
    barrier.wait(PATIENCE)
    return function(*args)


def together(function, each_args):
    """The results of processes that all start at one instant."""
    barrier = context.Barrier(len(each_args))
    children = [Child(_after, barrier, function, args) for args in each_args]
    try:
        return [child.result() for child in children]
    finally:
        for child in children:
            child.__exit__()


def environment_for(function):
    """An environment in which a new interpreter can import the function's module and these helpers."""
    folders = [Path(inspect.getfile(function)).parent, Path(__file__).parent]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


@contextmanager
def program(function, *args, launcher=()):
    """A whole interpreter, for what depends on how one starts and ends. Warnings are errors in it."""
    code = f"import sys, {function.__module__} as module; module.{function.__name__}(*sys.argv[1:])"
    # Development mode also reports slow callbacks, which depends on how busy the machine is.
    untimed = "import logging; logging.getLogger('asyncio').addFilter(lambda r: not r.msg.startswith('Executing')); "
    command = [*launcher, sys.executable, "-X", "dev", "-W", "error", "-c", untimed + code, *map(str, args)]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=environment_for(function), text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def output_of(function, *args, **options):
    """What a program prints. It must end well, and print nothing on stderr."""
    with program(function, *args, **options) as process:
        out, err = process.communicate(timeout=3 * PATIENCE)
    assert (process.returncode, err) == (0, ""), err
    return out.strip()
