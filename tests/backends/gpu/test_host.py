"""What the host must do around a launch, which only a real driver asks for."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from ridgeline.backends.gpu import device
from ridgeline.measure.check import Mismatch
from ridgeline.measure.gpu_timer import GpuTimer
from support.cases import qkv
from support.layouts import same_bits


def in_a_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_each_thread_calls_the_runtime_once_for_its_context(monkeypatch):
    facts = SimpleNamespace(
        name="", major=9, minor=0, multi_processor_count=1, shared_memory_per_block_optin=1
    )
    calls = []
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: facts)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: calls.append(1))
    for _ in range(2):
        in_a_new_thread(lambda: [device.describe(torch.device("cuda", 0)) for _ in range(3)])
    assert len(calls) == 2


@pytest.mark.backends("cuda")
def test_a_new_thread_may_start_with_descriptor_loads(backend):
    call = qkv(4096, width=256, heads=(4, 1, 1), head_dim=256).on(backend)
    expected = call.run()
    call.run()  # leaves free blocks, so that the thread's allocations don't call CUDA for it
    assert same_bits(in_a_new_thread(call.run), expected)


@pytest.mark.backends("cuda")
def test_a_timed_call_cannot_pass_with_the_result_of_the_one_before(backend):
    x, unrelated = torch.ones(2, 1024, device="cuda")

    def verify(name, result):
        if not torch.equal(result, x + 1):
            raise Mismatch(name)

    calls = {"adds": lambda: x + 1, "idles": lambda: (torch.empty_like(x), unrelated.neg_())[0]}
    timings = GpuTimer().measure(calls, verify=verify)
    assert [timing.status for timing in timings.values()] == ["ok", "wrong"]
