"""Runs a kernel's tasks on PyTorch's own threads.

Kernels are serial C functions that claim tasks from a shared counter. Entering them through the OpenMP
runtime that PyTorch has loaded shares its warm threads, and starts no second pool to compete with it.
"""

import ctypes
import inspect
import os
import struct
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from .compiler import INT, VOID, Floats, Routine, inline, numba_type, primitive
from .host import CACHE_LINE
from .memory import SCRATCH_BYTES, scratches
from .records import address_words, layout
from .vectors import address_of, emit_pointer, fetch_add, floats_at, i8, increment, ints_at

Message = ctypes.Array[ctypes.c_int64]  # a team, then its job
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# Below this many multiply-adds, waking a second thread costs more than it saves.
MIN_WORK_PER_THREAD = 1 << 20
ELEMENT_WORK = 32  # an element of an elementwise pass costs about this many multiply-adds
# Python's threads start anew for each call.
MIN_WORK_PER_PYTHON_THREAD = 1 << 26


class Team(NamedTuple):
    """What precedes a job in memory."""

    workers_started: int
    workers_stopped: int
    tasks_claimed: int
    tasks: int
    workers: int
    scratch: int


TEAM_BYTES = layout(Team).size + CACHE_LINE  # the gap keeps the counters off the job's cache lines
_pack_team = layout(Team).pack_into
STARTED, STOPPED, CLAIMED = range(3)  # the counters' places
NO_TASK = -1


def record_at(record: type) -> Callable[[int], Any]:
    """Makes a primitive that views an address as that record."""
    return primitive(numba_type(record), INT)(
        lambda builder, address: emit_pointer(builder, address, _bytes(record))
    )


def _bytes(record: type) -> ir.Type:
    return ir.ArrayType(i8, layout(record).size)


_team_at = record_at(Team)


@inline
def _claim(team: int) -> int:
    task = increment(ints_at(team) + CLAIMED)
    return task if task < _team_at(team).tasks else NO_TASK


@inline
def claim_early(scratch: Floats) -> int:
    """Lets a task take its successor, to fetch its data. It gets none if that could leave a worker idle."""
    address = ints_at(address_of(scratch) - CACHE_LINE)[0]
    team = _team_at(address)
    return _claim(address) if team.tasks_claimed + team.workers <= team.tasks else NO_TASK


class Kernel[Job: tuple]:
    """Decorates `run_task(job, task, scratch)`, where the job is a record and the scratch is the worker's."""

    def __init__(self, run_task: Callable[[Job, int, Floats], None]) -> None:
        job_type = next(iter(inspect.signature(run_task).parameters.values())).annotation
        run, job_at = inline(run_task), record_at(job_type)

        def work(team: int) -> None:
            worker = increment(ints_at(team) + STARTED)
            header = _team_at(team).scratch + worker * (CACHE_LINE + SCRATCH_BYTES)
            task = _claim(team)
            while task != NO_TASK:
                ints_at(header)[0] = team  # not sooner: a latecomer's scratch may be another call's by now
                run(job_at(team + TEAM_BYTES), task, floats_at(header + CACHE_LINE))
                task = _claim(team)
            increment(ints_at(team) + STOPPED)

        self._routine = Routine(work, VOID(INT), run_task)
        self.pack = struct.Struct(f"{TEAM_BYTES}x{layout(job_type).format}").pack
        self._message = ctypes.c_int64 * ((TEAM_BYTES + layout(job_type).size) // 8)
        self._address_words = tuple(address_words(job_type, TEAM_BYTES // 8))
        self._entry: Any = None

    def __call__(self, job: Job, tasks: int, work: int) -> Callable[..., None]:
        """Runs the tasks, and returns a function that runs them again on the tensors that it is given."""
        packed = self.pack(*job)
        self.run(self.bind(packed, ()), tasks, work)
        return lambda *tensors: self.run(self.bind(packed, tensors), tasks, work)

    def bind(self, packed: bytes, tensors: Iterable[Any]) -> Message:
        """Points a packed job's views, in order, at these tensors. A None leaves its view as it is."""
        message = self._message.from_buffer_copy(packed)
        for word, tensor in zip(self._address_words, tensors):  # noqa: B905 - trailing views may be absent
            if tensor is not None:
                message[word] = tensor.data_ptr()
        return message

    def run(self, message: Message, tasks: int, work: int) -> None:
        """Runs the tasks. `work` is their cost in multiply-adds, which decides how many threads pay off."""
        if self._entry is None:
            self._entry = _Entry(self._routine.address())
        workers = 1
        if tasks > 1 and work >= 2 * MIN_WORK_PER_THREAD:
            threads = torch.get_num_threads()
            workers = threads if _openmp else max(1, min(threads, tasks, work // MIN_WORK_PER_PYTHON_THREAD))
        scratch = scratches.reserve(workers)
        _pack_team(message, 0, 0, 0, 0, tasks, workers, scratch.address)
        if workers == 1:
            self._entry(message)
        elif _openmp:
            # Always the whole team: GNU OpenMP ends the threads that a smaller one leaves out.
            _openmp(self._entry, message, workers, 0)
        else:
            _run_on_python_threads(self._entry, message, workers)


def _disband(team: int) -> None:
    """Withdraws the unclaimed tasks, and waits for the workers that have one."""
    counters = ints_at(team)
    fetch_add(counters + CLAIMED, _team_at(team).tasks)
    while fetch_add(counters + STOPPED, 0) < fetch_add(counters + STARTED, 0):
        pass


_DISBAND = Routine(_disband, VOID(INT))


def _run_on_python_threads(entry: Callable[[Message], None], message: Message, workers: int) -> None:
    disband = _Entry(_DISBAND.address())
    helpers = [threading.Thread(target=entry, args=(message,)) for _ in range(workers - 1)]
    try:
        for helper in helpers:
            helper.start()
        entry(message)
        for helper in helpers:
            helper.join()
    finally:
        # A signal's handler may raise anywhere above, and the caller then frees the tensors. It could also
        # break off any wait in Python, but not this one.
        disband(message)


def _was_forked() -> bool:
    """Whether Linux marks this process as forked without an exec, for a child that imports us late."""
    forked_without_exec = 0x40
    try:
        return bool(
            int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]) & forked_without_exec
        )
    except OSError:
        return False


def _find_openmp() -> Any:
    """GNU's, LLVM's and Intel's runtimes all export this entry point, except on Windows."""
    # Linux binds PyTorch to the process's global symbols first, so a preloaded runtime replaces its own.
    libraries = [None, torch._C.__file__] if sys.platform == "linux" else [torch._C.__file__]
    found = (getattr(ctypes.CDLL(library), "GOMP_parallel", None) for library in libraries)
    parallel = next(filter(None, found), None)
    if parallel is not None:
        parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
        parallel.restype = None
    return parallel


def _abandon_openmp() -> None:
    """OpenMP would wait for ever on the parent's threads, which a forked child lacks."""
    global _openmp
    _openmp = None


_openmp = None if _was_forked() else _find_openmp()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_openmp)
