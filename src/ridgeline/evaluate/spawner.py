"""A server that imports PyTorch once and forks the child processes, so that each starts in milliseconds.

It also ends them: on request, and all of them if its owner dies. Multiprocessing's fork server can do
neither, and it runs the caller's main module again.
"""

import atexit
import ctypes
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import psutil

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


class Spawner:
    """Starts the server and sends it requests. The process that holds it is the server's owner."""

    _shared: "Spawner | None" = None

    @classmethod
    def shared(cls) -> "Spawner":
        """Returns at once; the first request waits for the imports."""
        if cls._shared is None or cls._shared._server.poll() is not None:
            cls._shared = cls()
        return cls._shared

    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        self._replies = self._socket.makefile("rb")
        self._asked = 0
        path = [entry or str(Path.cwd()) for entry in sys.path]
        code = f"import sys; sys.path[:] = {path!r}; from {__name__} import serve; serve({theirs.fileno()})"
        with theirs:
            self._server = subprocess.Popen(
                [sys.executable, "-c", code],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,  # Ctrl-C is for the owner
            )
        atexit.register(self._close)

    def spawn(self, descriptors: list[int]) -> int:
        """Starts `child.serve` with this process's environment and folder, and returns its process id."""
        return int(self._ask({"environment": dict(os.environ), "folder": str(Path.cwd())}, descriptors))

    def end(self, pid: int) -> int:
        """Kills a child and all that it started. Returns its exit code, or minus the signal that ended it."""
        try:
            return int(self._ask({"end": pid}, []))
        except OSError:
            return -signal.SIGKILL  # the server died, and its children with it

    def remove_at_exit(self, folder: Path) -> None:
        """Has the server remove the folder if it is still there when this process ends, however it ends."""
        self._ask({"remove": str(folder)}, [])

    def _ask(self, request: dict[str, Any], descriptors: list[int]) -> Any:
        self._asked += 1
        with suppress(BrokenPipeError):  # a server that failed has left its reason
            socket.send_fds(self._socket, [b"\n"], descriptors)
            self._socket.sendall(json.dumps(request | {"number": self._asked}).encode() + b"\n")
        # Replies to requests that Ctrl-C interrupted come first.
        for line in self._replies:
            reply = json.loads(line)
            if "error" in reply:
                raise OSError(f"could not start a child process: {reply['error']}")
            if reply["number"] == self._asked:
                return reply["value"]
        raise OSError("the process that starts child processes has died")

    def _close(self) -> None:
        self._replies.close()
        self._socket.close()
        if not self._asked:
            self._server.kill()  # it has had no request, so it has nothing to clean up
        self._server.wait()


def serve(descriptor: int) -> NoReturn:
    owner = socket.socket(fileno=descriptor)
    children: set[int] = set()
    folders: list[str] = []
    try:
        _prctl(PR_SET_CHILD_SUBREAPER, 1)
        child = import_module(".child", __package__)
        while (first := socket.recv_fds(owner, 1, 8))[0]:
            # The owner sends no more until it has the reply, so reading ahead loses nothing.
            with owner.makefile("rb") as lines:
                request = json.loads(lines.readline())
            if "end" in request:
                value = _end(request["end"], children)
            elif "remove" in request:
                value, folders = 0, [*filter(os.path.exists, folders), request["remove"]]
            elif value := os.fork():
                children.add(value)
            else:
                owner.close()
                _become_child(child, request, *first[1])
            for received in first[1]:
                os.close(received)
            owner.sendall(json.dumps({"number": request["number"], "value": value}).encode() + b"\n")
    except Exception as error:
        with suppress(OSError):
            owner.sendall(json.dumps({"error": f"{type(error).__name__}: {error}"}).encode() + b"\n")
    finally:
        for pid in list(children):
            _end(pid, children)
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
        os._exit(0)


def _become_child(child: Any, request: dict[str, Any], channel: int, output: int, arena: int) -> NoReturn:
    try:
        os.setpgid(0, 0)
        _prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        _prctl(PR_SET_CHILD_SUBREAPER, 1)  # its orphans stay its descendants, and count towards its memory
        os.dup2(output, 1)
        os.dup2(output, 2)
        for descriptor in (channel, output, arena):
            os.set_inheritable(descriptor, False)
        os.environ.clear()
        os.environ.update(request["environment"])
        os.chdir(request["folder"])
        child.serve(channel, arena)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _end(pid: int, children: set[int]) -> int:
    for kill in (os.kill, os.killpg):
        with suppress(OSError):
            kill(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    children.discard(pid)
    # Whatever left the child's process group has now been handed to this process.
    while strays := [process for process in psutil.Process().children() if process.pid not in children]:
        for stray in strays:
            os.kill(stray.pid, signal.SIGKILL)
            os.waitpid(stray.pid, 0)
    return code


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)
