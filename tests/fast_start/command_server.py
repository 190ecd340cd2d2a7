"""Runs each command in a process of its own, forked after the slow imports.

Those take several seconds, which is longer than most commands of the tests. A request is a socket
and the command's output file. The socket brings one line of JSON, and gets a line with the process
id, and then a line with the exit status.
"""

import atexit
import contextlib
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

MODULES = (
    "quick_hydra",
    *("torch._dynamo", "scipy.stats", "safetensors.torch", "matplotlib.backends.backend_pdf"),
    *("robustgap.report", "robustgap.scheduling.stages", "robustgap.planning.launch"),
    *("robustgap.cli", "robustgap.planning.dry_run", "robustgap.planning.stored_recipe"),
)
# The most processes that each command usually spawns. Further ones get a new interpreter.
SPARES = {"study": 3, "calibrate": 6, "train": 1, "measure": 1, "audit": 2}
LIBRARY_PATH = [path for path in sys.path[1:] if path not in os.environ["PYTHONPATH"].split(":")]


def serve():
    """Returns only in a command's process, with its request."""
    requests = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while fds := socket.recv_fds(requests, 1, 2)[1]:
        if not os.fork():
            requests.detach()
            return watch(*fds)
        for fd in fds:
            os.close(fd)
    os._exit(0)


def watch(channel, output):
    """Start the command, and report its end."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with socket.socket(fileno=channel) as test, test.makefile() as stream:
        request = json.loads(stream.readline())
        if not (child := os.fork()):
            return request | {"output": output}
        os.close(output)
        with contextlib.suppress(ConnectionError):
            test.sendall(b"%d\n" % child)
            test.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    os._exit(0)


def become(command, cwd, env, output, start_new_session):
    """Do what `python COMMAND > OUTPUT 2>&1` does, for `-m MODULE ...` or `SCRIPT ...`."""
    with open(os.devnull) as nothing, open(output, "w") as file:
        os.dup2(nothing.fileno(), 0)
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if start_new_session:
        os.setsid()
    is_module = command[0] == "-m"
    verb = command[1].rpartition(".")[2] if len(command) > 1 else None
    keep_spares(SPARES.get(verb, 0))
    start_afresh(command, cwd, env, os.path.join(cwd, os.path.dirname(command[0])).rstrip("/"))
    if is_module:
        sys.argv = ["-m", *command[2:]]
        importlib.reload(sys.modules["robustgap"])  # it looks at how Python was started
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = command
        runpy.run_path(command[0], run_name="__main__")


def start_afresh(command, cwd, env, first_path):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.orig_argv = [sys.executable, *command]
    sys.path[:] = first_path, *env["PYTHONPATH"].split(":"), *LIBRARY_PATH
    del sys.modules["sitecustomize"]
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("sitecustomize")
    if env.get("NO_FIGURES"):
        sys.modules["robustgap.report.background"].CAN_FORK = False
        sys.modules["robustgap.report.page"].render = lambda figure: ({"png": b""}, set())
    # Otherwise a command that forgot to seed these would still repeat its results.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()


def keep_spares(count):
    """Fork children before the command changes anything, for `multiprocessing` to spawn."""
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
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # the whole group gets Ctrl-C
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
    start_afresh(command, cwd, env, "")
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
    sys.argv = ["-c", command[-1]]
    exec(command[-2], {})  # it ends with sys.exit


def leave():
    """Skip the last part of Python's exit, which frees every module and so copies all its pages."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    status = 1
    atexit.register(leave)  # first, so that it runs last
    for module in MODULES:
        importlib.import_module(module)
    sys.modules["robustgap.config.compose"].compose("train", ["seed=0"])  # loads Hydra's plug-ins
    gc.freeze()
    try:
        become(**serve())
        status = 0
    except SystemExit as end:
        status = 1 if isinstance(end.code, str) else end.code or 0
        raise
