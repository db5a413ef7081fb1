"""Runs a kernel's tasks on PyTorch's own threads.

Kernels are serial C functions that claim tasks from a shared counter. Entering them through the OpenMP
runtime that PyTorch has loaded shares its warm threads, and starts no second pool to compete with it.

Every worker is given the address of one message:

    | team | gap of one cache line | job | items, if the job has a list of them |

The workers write to the team's counters, and the gap keeps those off the job's cache lines.
"""

import ctypes
import functools
import inspect
import itertools
import os
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from llvmlite import ir

from .compiler import INT, VOID, Floats, Routine, inline, numba_type, primitive
from .emit import emit_offset, emit_pointer, i8
from .host import CACHE_LINE
from .memory import SCRATCH_BYTES, scratches
from .structs import address_words, layout
from .vectors import address_of, fetch_add, floats_at, increment, ints_at

Message = ctypes.Array[ctypes.c_int64]
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

# Below this many multiply-adds, waking a second thread costs more than it saves.
MIN_WORK_PER_THREAD = 1 << 20
ELEMENT_WORK = 32  # an element of an elementwise pass costs about this many multiply-adds
# Python's threads start anew for each call.
MIN_WORK_PER_PYTHON_THREAD = 1 << 26


class Team(NamedTuple):
    """The workers of one run of a kernel."""

    workers_started: int
    workers_stopped: int
    tasks_claimed: int
    tasks: int
    workers: int
    scratch: int


TEAM_BYTES = layout(Team).size + CACHE_LINE
_pack_team = layout(Team).pack_into
STARTED, STOPPED, CLAIMED = map(Team._fields.index, ("workers_started", "workers_stopped", "tasks_claimed"))
NO_TASK = -1


def struct_at(cls: type) -> Callable[[int], Any]:
    """Makes a primitive that views an address as that struct."""
    memory = ir.ArrayType(i8, layout(cls).size)
    return primitive(numba_type(cls), INT)(lambda builder, address: emit_pointer(builder, address, memory))


def item_of(job_type: type, item_type: type) -> Callable[[Any, int], Any]:
    """Makes a primitive, `(job, index)`, that finds one of the structs that follow a job."""

    def find_item(builder: ir.IRBuilder, job: ir.Value, index: ir.Value) -> ir.Value:
        end = emit_pointer(builder, emit_offset(builder, job, 1), ir.ArrayType(i8, layout(item_type).size))
        return emit_offset(builder, end, index)

    return primitive(numba_type(item_type), numba_type(job_type), INT)(find_item)


_team_at = struct_at(Team)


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


class PackedJob:
    """A job as bytes, which can be run again on other tensors of the same layouts."""

    def __init__(self, job: tuple[Any, ...], items: Sequence[tuple[Any, ...]] = ()) -> None:
        self._message, pack_job = _describe_message(type(job), type(items[0]) if items else None, len(items))
        self._bytes = pack_job(*job, *itertools.chain(*items))

    def bind(self, words: Iterable[int] = (), tensors: Iterable[Any] = ()) -> Message:
        """A new message, with the tensors' addresses at those words. A None leaves its view as it is."""
        message = self._message.from_buffer_copy(self._bytes)
        for word, tensor in zip(words, tensors):  # noqa: B905 - trailing views may be absent
            if tensor is not None:
                message[word] = tensor.data_ptr()
        return message


@functools.cache
def _describe_message(job_type: type, item_type: type | None, count: int) -> tuple[Any, Callable[..., bytes]]:
    """The message's C type, and a function that packs it from the fields of the job and of its items."""
    items = layout(item_type).format * count if item_type else ""
    message = struct.Struct(f"{TEAM_BYTES}x{layout(job_type).format}{items}")
    return ctypes.c_int64 * (message.size // 8), message.pack


@functools.cache
def find_words(job_type: type, *views: str) -> tuple[int, ...]:
    """Where a message keeps the addresses of the job's views of those names, or else of all, in order."""
    words = address_words(job_type, TEAM_BYTES // 8)
    return tuple(words[view] for view in views or words)


@functools.cache
def find_item_words(job_type: type, item_type: type, count: int, *views: str) -> tuple[int, ...]:
    """Where items keep the addresses of those views: the first view of every item, then the second..."""
    start, step = (TEAM_BYTES + layout(job_type).size) // 8, layout(item_type).size // 8
    words = address_words(item_type, start)
    return tuple(words[view] + index * step for view in views for index in range(count))


class Kernel[Job: tuple]:
    """Decorates `run_task(job, task, scratch)`, where the job is a struct and the scratch is the worker's."""

    def __init__(self, run_task: Callable[[Job, int, Floats], None]) -> None:
        job_type = next(iter(inspect.signature(run_task).parameters.values())).annotation
        run, job_at = inline(run_task), struct_at(job_type)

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
        self._entry: Any = None

    def __call__(self, job: Job, tasks: int, work: int) -> Callable[..., None]:
        """Runs the tasks. Returns a function that does so again, given a tensor for each view in order."""
        packed, words = PackedJob(job), find_words(type(job))
        self.run(packed.bind(), tasks, work)
        return lambda *tensors: self.run(packed.bind(words, tensors), tasks, work)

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
