"""Starts a command through fast_start/command_server.py."""

import contextlib
import functools
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PYTHONPATH = os.pathsep.join(map(str, (ROOT, ROOT / "tests/fast_start")))


@functools.cache
def _server():
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, ROOT / "tests/fast_start/command_server.py"]
        env = os.environ | {"PYTHONPATH": PYTHONPATH}
        return ours, subprocess.Popen(command, cwd=ROOT, env=env, stdin=theirs)


def can_fork(cwd, env):
    """A fork would ignore settings for Python's start, and modules that hide installed ones."""
    if any(env[name] != os.environ.get(name) for name in env if re.match("PYTHON(?!PATH)", name)):
        return False
    folders = {Path(cwd), *map(Path, env["PYTHONPATH"].split(os.pathsep))} - {ROOT}
    names = {path.stem for folder in folders for path in folder.glob("[!_]*")}
    return names.isdisjoint(["robustgap", *os.listdir(sysconfig.get_path("purelib"))])


class Forked:
    """`python COMMAND`, as far as the tests use a Popen. Its stderr goes to `stdout`."""

    def __init__(self, command, cwd, env, start_new_session=False):
        ours, theirs = socket.socketpair()
        reading, writing = os.pipe()
        with theirs:
            socket.send_fds(_server()[0], [b"."], [theirs.fileno(), writing])
        os.close(writing)
        request = {"command": list(map(str, command)), "cwd": os.path.abspath(cwd), "env": env}
        request["start_new_session"] = start_new_session
        with ours:
            ours.sendall(f"{json.dumps(request)}\n".encode())
            self.answers = ours.makefile("rb", buffering=0)
        self.pid, self.returncode = int(self.answers.readline()), None
        self.stdout = os.fdopen(reading)

    def wait(self, timeout=None):
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(self.pid, timeout)
        return self.returncode

    def poll(self, timeout=0):
        if self.returncode is None and select.select([self.answers], [], [], timeout)[0]:
            with self.answers:
                self.returncode = int(self.answers.readline())
        return self.returncode

    def communicate(self, timeout=None):
        """After `timeout` seconds, the command is killed."""
        limit = threading.Timer(timeout, self.kill)
        limit.start()
        try:
            with self.stdout:
                output = self.stdout.read()
        finally:
            limit.cancel()
            limit.join()
        self.wait(timeout)
        return output, None

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        if error:  # such as the test's timeout
            self.kill()
        self.stdout.close()
        self.wait()
