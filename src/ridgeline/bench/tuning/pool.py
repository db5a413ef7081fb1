"""Processes in which a job may crash or hang at no cost to the others."""

import multiprocessing
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any


class Workers:
    def __init__(self, count: int, stuck_seconds: float = 120) -> None:
        self._stuck_seconds = stuck_seconds
        self._processes: dict[Connection, Any] = {}
        for _ in range(count):
            self._start()

    def run(self, jobs: Mapping[Any, Callable[[], object]], deadline: float) -> dict[Any, str | None]:
        """Starts jobs until the deadline. Returns why each of those failed, or None where it didn't."""
        waiting = list(jobs)[::-1]
        outcomes: dict[Any, str | None] = {}
        running: dict[Any, tuple[Any, float]] = {}
        while True:
            for pipe in self._processes:
                if pipe not in running and waiting and time.monotonic() < deadline:
                    running[pipe] = (waiting[-1], time.monotonic() + self._stuck_seconds)
                    with suppress(ConnectionError):  # a dead worker shows when its answer is read
                        pipe.send(jobs[waiting.pop()])
            if not running:
                return outcomes
            soonest = min(running, key=lambda pipe: running[pipe][1])
            answered: list[Any] = wait(running, max(running[soonest][1] - time.monotonic(), 0))
            for pipe in answered or [soonest]:
                try:
                    reason = pipe.recv() if answered else f"still running after {self._stuck_seconds:g} s"
                except (EOFError, ConnectionError):
                    reason = "its process died"
                outcomes[running.pop(pipe)[0]] = reason
                if reason is not None:
                    self._stop(pipe)  # after a fault, a CUDA context is of no more use
                    self._start()

    def close(self) -> None:
        for pipe in list(self._processes):
            self._stop(pipe)

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # inherited, so Ctrl-C is left to us
        try:
            process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        theirs.close()
        self._processes[ours] = process

    def _stop(self, pipe: Connection) -> None:
        process = self._processes.pop(pipe)
        process.kill()
        process.join()
        pipe.close()


def _serve(pipe: Connection) -> None:
    with suppress(EOFError, ConnectionError):
        while True:
            job, reason = pipe.recv(), None
            try:
                job()
            except Exception as error:
                reason = f"{type(error).__name__}: {error}".splitlines()[0]
            pipe.send(reason)
