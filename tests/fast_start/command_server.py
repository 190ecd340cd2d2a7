"""Runs each command in a process of its own, forked after the large libraries were imported.

Those imports take several seconds, which is longer than most commands of the tests. robustgap is
imported anew by each command, and by each of its workers. A request is one line of JSON. The answer
is a line with the process id, and then a line with the exit status.
"""

import fcntl
import gc
import importlib
import json
import multiprocessing.util
import os
import runpy
import signal
import socket
import sys

LIBRARIES = (
    *("hydra", "pandas", "pydantic.main", "rich.progress", "scipy.stats", "torch", "torch._dynamo"),
    *("matplotlib.figure", "matplotlib.backends.backend_agg", "matplotlib.backends.backend_pdf"),
    *("submitit", "safetensors.torch", "jinja2"),
)
# The most processes that each command usually spawns. Further ones get a new interpreter.
SPARES = {"study": 3, "calibrate": 6, "train": 1, "measure": 1, "audit": 2}


def serve():
    """Returns only in a forked process, with its request."""
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(child, flush=True)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


def become(command, cwd, env, output):
    """Do what `python COMMAND > OUTPUT 2>&1` does, for `-m MODULE ...` or `SCRIPT ...`."""
    with open(os.devnull) as nothing, open(output, "a") as file:
        os.dup2(nothing.fileno(), 0)
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    is_module = command[0] == "-m"
    verb = command[1].rpartition(".")[2] if len(command) > 1 else None
    keep_spares(SPARES.get(verb, 0))
    start_afresh(command, cwd, env)
    stand_ins = [name for name in os.listdir() if name.endswith(".py") and name[:-3] in sys.modules]
    assert not stand_ins, f"{stand_ins} would be ignored, so call run() with fresh=True"
    if is_module:
        sys.path[0], sys.argv = os.getcwd(), ["-m", *command[2:]]
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.path[0], sys.argv = os.path.dirname(command[0]), command
        runpy.run_path(command[0], run_name="__main__")


def start_afresh(command, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.orig_argv = [sys.executable, *command]
    # Otherwise a command that forgot to seed these would still repeat its results.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()


def keep_spares(count):
    """Fork children now, while nothing of robustgap is loaded, for `multiprocessing` to spawn."""
    spares, spawn = [], multiprocessing.util.spawnv_passfds
    for _ in range(count):
        ours, theirs = socket.socketpair()
        if not (child := os.fork()):
            for channel in ours, *(channel for _, channel in spares):
                channel.close()
            wait_to_be_spawned(theirs)
        theirs.close()
        spares.append((child, ours))

    def spawn_spare(path, args, fds):
        if not spares or args[-1] != "--multiprocessing-fork":
            return spawn(path, args, fds)
        child, channel = spares.pop()
        blocked = list(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
        request = [args[1:], os.getcwd(), dict(os.environ)], blocked, list(fds)
        with channel:
            socket.send_fds(channel, [b"."], fds)
            channel.sendall(json.dumps(request).encode())
        return child

    multiprocessing.util.spawnv_passfds = spawn_spare


def wait_to_be_spawned(channel):
    with channel, channel.makefile() as stream:
        if not (received := socket.recv_fds(channel, 1, 64)[1]):  # the command has ended
            os._exit(0)
        (command, cwd, env), blocked, numbers = json.load(stream)
    # The files need the numbers that they have in the parent, which may be in use until here.
    moved = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(*numbers, *received) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(moved, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    start_afresh(command, cwd, env)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    sys.argv = ["-c", command[-1]]
    exec(command[-2], {})  # it ends with sys.exit


if __name__ == "__main__":
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()
    become(**serve())
