"""The loop that a child process runs: it becomes a judge or a contender, and answers requests."""

import ctypes
import faulthandler
import pickle
import platform
import socket
import sys
from typing import Any

from pydantic_core import to_json

from . import messages
from .contender import Contender
from .judge import Judge
from .loading import describe
from .messages import Failure

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
ROLES: dict[str, type[Judge | Contender]] = {"judge": Judge, "contender": Contender}


class _Unpickler(pickle.Unpickler):
    """Needs no import for our own classes, so a solution may make this package impossible to import."""

    def find_class(self, module: str, name: str) -> Any:
        return getattr(messages, name) if module == messages.__name__ else super().find_class(module, name)


def serve(channel: int, arena: int) -> None:
    faulthandler.enable()
    sys.stdout = open(1, "w", buffering=1, errors="replace", closefd=False)  # noqa: SIM115
    _keep_freed_memory()
    connection = socket.socket(fileno=channel)
    # Only this direction is pickled: the parent is trusted.
    requests = connection.makefile("rb")
    role = ROLES[_Unpickler(requests).load()](arena)
    while requests.peek(1):
        method, arguments = _Unpickler(requests).load()
        reply: dict[str, Any]
        try:
            reply = {"value": getattr(role, method)(*arguments)}
        except Failure as failure:
            reply = {"failure": failure}
        except BaseException as error:
            reply = {"failure": Failure(role.BLAME, describe(error))}
        sys.stdout.flush()
        connection.sendall(to_json(reply, inf_nan_mode="constants") + b"\n")


def _keep_freed_memory() -> None:
    """Fixes glibc's adaptive thresholds, or page faults would slow only the solution or the reference."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 256 << 20)
