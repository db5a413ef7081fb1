"""The ops use PyTorch's threads, and survive Python's threads and worker processes."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Thread

import pytest
import torch

from backends.cpu.workloads import OPS, TESTS, run_python
from ridgeline.backends.cpu.jit import threads
from support.cases import prefill
from support.layouts import same_bits


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("build", OPS.values(), ids=OPS)
def test_ops_follow_pytorchs_thread_count_and_leave_it_unchanged(build, count):
    call = build()

    def count_helpers():
        torch.get_num_threads()  # or PyTorch's first use in this thread would undo the setting
        torch.set_num_threads(count)
        before = set(Path("/proc/self/task").iterdir())
        call.run()
        return len(set(Path("/proc/self/task").iterdir()) - before), torch.get_num_threads()

    # OpenMP starts a new team for each calling thread.
    with ThreadPoolExecutor(1) as caller:
        assert caller.submit(count_helpers).result() == (count - 1, count)


COUNT_NEW_THREADS = """
import os, torch
from backends.cpu.workloads import OPS
call = OPS["merge"]()
torch.set_num_threads(1)
call.run()
torch.set_num_threads(4)
torch.ones(1 << 20).add_(1)
before = set(os.listdir("/proc/self/task"))
call.run()
print(len(set(os.listdir("/proc/self/task")) - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="preloads a library")
def test_a_preloaded_openmp_runtime_is_shared_with_pytorch(tmp_path):
    mapped = (Path(word) for word in Path("/proc/self/maps").read_text().split())
    runtime = next(path for path in mapped if path.name.startswith("libgomp"))
    # Under another name, a copy stands in for Intel's runtime.
    (other := tmp_path / "other.so").write_bytes(runtime.read_bytes().replace(b"libgomp", b"libcopy"))
    assert run_python("-c", COUNT_NEW_THREADS, LD_PRELOAD=other).strip() == "0"


class Interrupt(Exception):  # noqa: N818 - as in KeyboardInterrupt
    pass


@pytest.mark.parametrize("method", ["start", "join"])
def test_no_python_thread_writes_after_an_interrupt(monkeypatch, method):
    call = prefill([2048], heads=(4, 4), dims=(128, 128)).but(return_lse=False)
    out = call.run()
    torch.set_num_threads(2)
    monkeypatch.setattr(threads, "_openmp", None)
    helpers, start, join = [], Thread.start, Thread.join
    call.but(out=out).run()

    def start_and_note(helper):
        helpers.append(helper)
        start(helper)
        if method == "start":
            raise Interrupt

    def interrupt(helper):
        raise Interrupt

    monkeypatch.setattr(Thread, "start", start_and_note)
    monkeypatch.setattr(Thread, "join", interrupt)
    for _ in range(10):
        with pytest.raises(Interrupt):
            call.but(out=out).run()
        out.view(torch.uint8).numpy().fill(0)
        join(helpers.pop())
        assert not out.any()


def test_several_python_threads_call_at_once():
    calls = [build() for build in OPS.values() for _ in range(2)]
    expected = [call.run() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda call: call.run(), calls * 5))
    assert same_bits(results, expected * 5)


@pytest.mark.parametrize("start", ["fork", "spawn", "fork-then-import"])
def test_worker_processes_get_the_parents_results(start):
    in_parent, in_worker = run_python(TESTS / "backends/cpu" / "worker_process.py", start).splitlines()
    assert len(in_parent.split()) == len(OPS)
    assert in_worker == in_parent
