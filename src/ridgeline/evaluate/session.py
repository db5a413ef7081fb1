"""Starts the judge and the contender, and replaces them when a workload ends badly."""

import ctypes
import os
import shutil
import sys
import tempfile
from collections.abc import Generator, Iterable
from contextlib import ExitStack, closing, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import IO

import psutil

from .job import EvalJob
from .messages import Failure, Handle, Machine, Outcome
from .spawner import Spawner
from .trial import WorkloadTrial
from .worker import Worker

MEMORY_SHARE = 0.8
START_S = 120
MFD_CLOEXEC = 1
CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def evaluate(job: EvalJob, indices: Iterable[int] | None = None) -> Generator[Outcome, None, None]:
    """Yields each workload's outcome as it is reached. Raises `ValueError` if the device isn't there."""
    with closing(Session(job)) as session:
        for index in range(len(job.workloads)) if indices is None else indices:
            yield session.evaluate(index)


class Session:
    def __init__(self, job: EvalJob) -> None:
        self._job, self._options = job, job.options
        limit = self._options.memory_limit_gib
        self._memory_limit = int(limit * 2**30 if limit else _total_memory() * MEMORY_SHARE)
        self._staging = Path(tempfile.mkdtemp(prefix="ridgeline-eval-")).resolve()
        self._children = ExitStack()
        self._uses_triton = job.solution.uses_triton
        self._is_running = False
        self._failed_to_load: Failure | None = None

    def close(self) -> None:
        self._stop()
        if not self._options.keep_staging:
            shutil.rmtree(self._staging, ignore_errors=True)

    def evaluate(self, index: int) -> Outcome:
        needs_start = not self._is_running and self._failed_to_load is None
        if needs_start:
            self._start()
        outcome = Outcome(index, "PASSED", self._machine, datetime.now(UTC).isoformat())
        outcome.interpreted = self._machine.device == "cpu" and self._uses_triton
        try:
            if needs_start:
                self._load()
            if self._failed_to_load:
                raise self._failed_to_load
            WorkloadTrial(self._job, self._judge, self._contender, outcome).run(self._memory_limit)
        except Failure as failure:
            outcome.status, outcome.log, outcome.errors = failure.status, failure.log, failure.errors
            outcome.samples_us, outcome.reference_samples_us = [], []
            # The next workload gets new processes, unless these only gave a wrong answer.
            if not failure.status.startswith("INCORRECT"):
                self._stop()
        printed = (self._judge if outcome.status == "INVALID_REFERENCE" else self._contender).take_output()
        if printed:
            outcome.log = f"{outcome.log}\nIt printed:\n{printed}".strip()
        if self._options.keep_staging:
            outcome.staging = str(self._staging)
        return outcome

    def _start(self) -> None:
        if not self._options.keep_staging:
            Spawner.shared().remove_at_exit(self._staging)
        with _unnamed_file() as arena:
            self._judge, self._contender = workers = [
                self._children.enter_context(closing(Worker(role, arena.fileno(), self._memory_limit)))
                for role in ("judge", "contender")
            ]
        try:
            for worker in workers:
                worker.allow(START_S, "starting up")
                worker.send("open", self._options.device)
            self._machine, handle = self._judge.receive(tuple[Machine, Handle])
            self._contender.receive()
            if handle.cuda and not self._contender.ask("can_attach", handle, returns=bool):
                self._judge.ask("share_through_host")
        except Failure as failure:
            raise ValueError(failure.log.splitlines()[0].removeprefix("ValueError: ")) from None
        self._is_running = True

    def _load(self) -> None:
        job, options = self._job, self._options
        try:
            if job.config.lock_clocks and os.environ.get("SOL_EXECBENCH_CLOCKS_LOCKED") != "1":
                raise Failure("RUNTIME_ERROR", "lock the clocks, then set SOL_EXECBENCH_CLOCKS_LOCKED=1")
            problem, solution = self._write_sources()
            self._judge.allow(options.timeout_s, "--timeout")
            self._judge.ask("load", job.definition, problem, job.folders, options.official)
            if job.solution.spec.is_compiled:
                self._contender.allow(options.compile_timeout_s, "--compile-timeout")
            else:
                self._contender.allow(options.timeout_s, "--timeout")
            self._contender.ask(
                "load", job.solution, job.definition, solution, options.official, job.config.seed
            )
        except Failure as failure:
            self._failed_to_load = failure
            raise

    def _write_sources(self) -> tuple[Path, Path]:
        problem, solution = self._staging / "problem", self._staging / "solution"
        contents = {solution / source.path: source.content or "" for source in self._job.solution.sources}
        for path, content in {problem / "reference.py": self._job.definition.reference, **contents}.items():
            try:
                if not path.exists():  # a rewritten file would be compiled again
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_text(content, encoding="utf-8")
            except OSError as error:
                raise Failure(
                    "COMPILE_ERROR", f"could not write {path.name[:100]}: {error.strerror}"
                ) from None
        return problem, solution

    def _stop(self) -> None:
        self._is_running = False
        self._children.close()


def _total_memory() -> int:
    """The machine's or, in a container, the container's."""
    sizes = [psutil.virtual_memory().total]
    for path in CONTAINER_LIMITS:
        with suppress(OSError, ValueError):  # no such file, or "max"
            sizes.append(int(Path(path).read_text()))
    return min(sizes)


def _unnamed_file() -> IO[bytes]:
    """In memory where the system allows it. /dev/shm would do, but containers make it tiny."""
    if sys.platform != "linux":
        return tempfile.TemporaryFile()
    # A Python built for old C libraries, as conda's is, has no `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"arena", MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memfd_create")
    return os.fdopen(descriptor, "rb")
