"""The parent's end of a child process, with limits on its time and resident memory."""

import json
import os
import pickle
import selectors
import signal
import socket
import time
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

import psutil
from pydantic import TypeAdapter

from .messages import Failure, Status
from .spawner import Spawner

POLL_S = 0.02
FAMILY_POLL_S = 0.5  # finding descendants reads the whole process table
EXIT_S = 1  # how long a child that has closed its socket gets to exit by itself
MAX_REPLY_BYTES = 64 << 20
KEPT_OUTPUT_BYTES = 8 << 10

_adapter = cache(TypeAdapter)


class Worker:
    """A child runs only while a request is open. In between it is stopped, with its threads and processes.

    So it can't work outside the parent's clock, and its spinning threads can't slow the other child's calls.
    """

    def __init__(self, role: str, arena: int, memory_limit: int) -> None:
        self._subject = "the solution" if role == "contender" else "the reference"
        self._is_trusted = role == "judge"
        self._memory_limit = memory_limit
        self._spawner = Spawner.shared()
        self._socket, theirs = socket.socketpair()
        self._output, their_output = os.pipe()
        try:
            self._pid = self._spawner.spawn([theirs.fileno(), their_output, arena])
        finally:
            theirs.close()
            os.close(their_output)
        os.set_blocking(self._output, False)
        self._selector = selectors.DefaultSelector()
        for source in (self._socket, self._output):
            self._selector.register(source, selectors.EVENT_READ)
        self._family = [psutil.Process(self._pid)]
        self._polled = self._family_polled = self._sent = time.perf_counter()
        self._printed = b""
        self._exit_code: int | None = None
        self.round_trip_us = 0.0
        self.allow(float("inf"), "")
        self._socket.sendall(pickle.dumps(role))

    @property
    def is_alive(self) -> bool:
        return self._exit_code is None

    def allow(self, seconds: float, option: str) -> None:
        """Sets the time that the following requests may take in all."""
        self._left_s, self._limit = seconds, f"{seconds:g} s ({option})"

    def ask(self, method: str, *arguments: Any, returns: Any = None) -> Any:
        self.send(method, *arguments)
        return self.receive(returns)

    def send(self, method: str, *arguments: Any) -> None:
        request = pickle.dumps((method, arguments))
        self._socket.settimeout(min(max(self._left_s, POLL_S), 60))
        self._sent = time.perf_counter()
        self._signal(signal.SIGCONT)
        with suppress(OSError):  # `receive` finds out why
            self._socket.sendall(request)

    def receive(self, returns: Any = None) -> Any:
        """The reply, validated as `returns`. Raises the `Failure` that the child reported or came to."""
        line = self._read_line()
        self._signal(signal.SIGSTOP)
        elapsed = time.perf_counter() - self._sent
        self._left_s -= elapsed
        self.round_trip_us = elapsed * 1e6
        self._check_memory()
        try:
            reply = json.loads(line)
            if "failure" not in reply:
                return _adapter(returns).validate_python(reply["value"])
            failure = _adapter(Failure).validate_python(reply["failure"])
            if not self._is_trusted and failure.status not in (
                "RUNTIME_ERROR",
                "COMPILE_ERROR",
                "REWARD_HACK",
            ):
                raise ValueError("only the judge may reach a verdict")
        except (ValueError, TypeError, KeyError, RecursionError):
            self._fail("REWARD_HACK", "sent a message that the harness didn't write")
        raise failure

    def take_output(self) -> str:
        """The end of what the child has printed since the last time."""
        if self.is_alive:
            self._read_output()
        printed, self._printed = self._printed, b""
        return printed.decode(errors="replace").strip()

    def close(self) -> int:
        if self._exit_code is None:
            self._exit_code = self._spawner.end(self._pid)
            self._read_output()
            self._selector.close()
            self._socket.close()
            os.close(self._output)
        return self._exit_code

    def _read_line(self) -> bytes:
        line = bytearray()
        while not line.endswith(b"\n"):
            ready = [key.fileobj for key, _ in self._selector.select(POLL_S)]
            if self._socket in ready:
                received = b""
                with suppress(ConnectionError):
                    received = self._socket.recv(1 << 16)
                line += received
                if not received:
                    self._report_death()
                if line.endswith(b"\n") or len(line) > MAX_REPLY_BYTES:
                    break
            elif ready:
                self._read_output()
            elif self._has_exited():  # a process that it forked may hold the socket open
                self._report_death()
            if time.perf_counter() - self._sent > self._left_s:
                self._fail("TIMEOUT", f"took longer than {self._limit}")
            self._check_memory()
        return bytes(line)

    def _read_output(self) -> None:
        with suppress(BlockingIOError):
            self._printed = (self._printed + os.read(self._output, 1 << 16))[-KEPT_OUTPUT_BYTES:]

    def _has_exited(self) -> bool:
        try:
            return self._family[0].status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def _report_death(self) -> NoReturn:
        deadline = time.perf_counter() + EXIT_S
        while not self._has_exited() and time.perf_counter() < deadline:
            time.sleep(0.002)
        code = self.close()
        how = (
            f"exited with code {code}"
            if code >= 0
            else f"was ended by signal {-code} ({signal.strsignal(-code)})"
        )
        self._fail("RUNTIME_ERROR", f"crashed: its process {how}")

    def _check_memory(self) -> None:
        now = time.perf_counter()
        if now - self._polled < POLL_S:
            return
        self._polled, resident = now, 0
        if now - self._family_polled > FAMILY_POLL_S:
            self._family_polled = now
            with suppress(psutil.Error):
                self._family[1:] = self._family[0].children(recursive=True)
        for process in self._family:
            with suppress(psutil.Error):
                resident += process.memory_info().rss
        if resident > self._memory_limit and len(self._family) > 1:
            resident = self._proportional_memory()
        if resident > self._memory_limit:
            self._fail(
                "RUNTIME_ERROR", f"used over {self._memory_limit / 2**30:.3g} GiB of memory (--memory-limit)"
            )

    def _proportional_memory(self) -> int:
        """Counts memory that forked processes share once. It is slower to find than their resident sizes."""
        total = 0
        for process in self._family:
            with suppress(psutil.Error):
                memory = process.memory_full_info()
                total += getattr(memory, "pss", memory.uss)
        return total

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, number)

    def _fail(self, status: Status, what: str) -> NoReturn:
        self.close()
        raise Failure("INVALID_REFERENCE" if self._is_trusted else status, f"{self._subject} {what}")
