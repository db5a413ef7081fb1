"""The ops as PyTorch sees them. Registration sits above the back ends, so the interpreter adds nothing."""

import contextlib
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo import convert_frame
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ridgeline as rl
from support import cases
from support.cases import SAMPLES
from support.layouts import same_bits

pytestmark = pytest.mark.backends("cpu", "cuda")

every_op = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


class Caller(torch.nn.Module):
    """Makes a call with other tensors in the place of its own."""

    def __init__(self, call):
        super().__init__()
        self.call = call

    def forward(self, tensors):
        remaining = iter(tensors)
        return tree_leaves(self.call.map(lambda _: next(remaining)).run())


def compiled(call):
    op = getattr(rl, call.op)
    torch.compiler.reset()
    return torch.compile(lambda arguments: op(**arguments), fullgraph=True, dynamic=True, backend="aot_eager")


@every_op
def test_opcheck(backend, sample, monkeypatch):
    call = sample(20).on(backend)
    with Recorder() as recorder:
        call.run()
    ((op, arguments),) = recorder.calls
    assert op.name() == f"ridgeline::{call.op}"
    # The schema check compares inputs with `allclose`, which has no FP8 kernel.
    allclose = torch.allclose
    monkeypatch.setattr(
        torch, "allclose", lambda a, b, **options: allclose(a.double(), b.double(), **options)
    )
    assert list(torch.library.opcheck(op, arguments).values()) == ["SUCCESS"] * 4


@every_op
def test_one_graph_serves_every_length(backend, sample):
    first, second = sample(21).on(backend), sample(27).on(backend)
    function = compiled(first)
    # With duck shapes, sizes that happen to be equal in the first call would have to stay equal.
    with shape_config.patch(use_duck_shape=False):
        assert same_bits(function(first.arguments), first.run())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert same_bits(function(second.arguments), second.run())


@pytest.mark.parametrize("op", ["prefill", "mla"])
def test_out_is_written_under_compilation(backend, op):
    call = SAMPLES[op](20).on(backend)
    out = torch.empty_like(call.tensors[0])
    assert compiled(call)(call.but(out=out).arguments)[0] is out
    assert same_bits(out, call.run()[0])


def test_one_graph_serves_a_strided_out_of_every_length(backend):
    first, second = (SAMPLES["prefill"](n).on(backend) for n in (21, 27))
    function = compiled(first)
    for call, stance in ((first, "default"), (second, "fail_on_recompile")):
        out = torch.empty_like(call["q"].transpose(0, 1).contiguous()).transpose(0, 1)
        with torch.compiler.set_stance(stance), shape_config.patch(use_duck_shape=False):
            function(call.but(out=out).arguments)
        assert same_bits(out, call.run()[0])


def files_compiled_by(function):
    torch.compiler.reset()
    result = torch.compile(function, backend="eager")()
    return result, {Path(code().co_filename) for code in convert_frame.input_codes.seen if code()}


@pytest.mark.filterwarnings("error:Dynamo does not know how to trace")
@pytest.mark.parametrize("needs_dispatcher", [False, True])
def test_a_graph_break_does_not_send_the_compiler_into_the_back_end(backend, needs_dispatcher):
    call = SAMPLES["prefill"](20).on(backend).but(sm_scale=1 / np.sqrt(64))  # NumPy's scalars break a graph
    expected = call.run()
    call["q"].requires_grad_(needs_dispatcher)

    def run_after_an_error():
        with contextlib.suppress(ValueError):
            rl.ragged_prefill(**call.arguments | {"softcap": 0})  # the compiler gives up on what raises
        return rl.ragged_prefill(**call.arguments)

    for function in (lambda: rl.ragged_prefill(**call.arguments), run_after_an_error):
        result, files = files_compiled_by(function)
        assert same_bits([output.detach() for output in result], expected)
        assert Path(__file__) in files
        assert not [file for file in files if {"backends", "cpu.py", "gpu.py", "numba"} & {*file.parts}]


def test_backward_raises_under_compilation_and_forward_does_not(backend):
    call = SAMPLES["qkv"](20).on(backend).map(torch.Tensor.requires_grad_)
    q, _, _ = compiled(call)(call.arguments)
    with pytest.raises(RuntimeError, match="inference only"):
        q.sum().backward()


@every_op
def test_meta_tensors_give_the_outputs_layout(backend, sample):
    call = sample(20).on(backend)
    for real, meta in zip(call.run(), call.map(lambda tensor: tensor.to("meta")).run(), strict=True):
        assert (meta.shape, meta.stride(), meta.dtype) == (real.shape, real.stride(), real.dtype)


@every_op
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_serves_other_lengths_after_saving(backend, sample, strict):
    first, second = sample(21).on(backend), sample(27).on(backend)
    lengths = [
        {axis: torch.export.Dim.DYNAMIC for axis in range(a.ndim) if a.shape[axis] != b.shape[axis]}
        for a, b in zip(first.tensors, second.tensors, strict=True)
    ]
    program = torch.export.export(Caller(first), (first.tensors,), dynamic_shapes=(lengths,), strict=strict)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    assert same_bits(torch.export.load(file).module()(second.tensors), tree_leaves(second.run()))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_prefill_serves_any_number_of_requests(backend, strict):
    first, second = (
        cases.prefill(lengths).but(kv_indptr=None).on(backend) for lengths in ([9, 4], [3, 5, 1, 4])
    )
    lengths = [{0: torch.export.Dim("bounds")} if tensor.ndim == 1 else {} for tensor in first.tensors]
    program = torch.export.export(Caller(first), (first.tensors,), dynamic_shapes=(lengths,), strict=strict)
    assert same_bits(program.module()(second.tensors), tree_leaves(second.run()))


def test_an_exported_program_checks_its_tensors(backend):
    call = SAMPLES["prefill"](20).on(backend)
    program = torch.export.export(Caller(call), (call.tensors,)).module()
    with pytest.raises(TypeError, match=r"^qo_indptr: expected dtype"):
        program(call.but(qo_indptr=call["qo_indptr"].float()).tensors)


def test_inductor_runs_every_op_under_inference_mode_and_autocast(backend):
    first, second = ([sample(n).on(backend) for sample in SAMPLES.values()] for n in (21, 27))
    ops = [getattr(rl, call.op) for call in first]

    def run_all(calls):
        return [op(**arguments) for op, arguments in zip(ops, calls, strict=True)]

    torch.compiler.reset()
    function = torch.compile(run_all, fullgraph=True, dynamic=True)
    for calls, stance in ((first, "default"), (second, "fail_on_recompile")):
        expected = [call.run() for call in calls]
        with (
            torch.inference_mode(),
            torch.autocast(backend.device, torch.float16),
            torch.compiler.set_stance(stance),
            shape_config.patch(use_duck_shape=False),
        ):
            assert same_bits(function([call.arguments for call in calls]), expected)


def test_threads_get_their_own_results(backend):
    calls = [sample(n).on(backend) for sample in SAMPLES.values() for n in (21, 27)]
    expected = [call.run() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert same_bits(list(pool.map(lambda call: call.run(), calls * 5)), expected * 5)


NEW_PROCESS = """
import multiprocessing, sys
import torch
import ridgeline as rl

def run_all(device):
    from support.backends import BACKENDS
    from support.cases import SAMPLES
    torch.manual_seed(0)
    results = [sample(20).on(BACKENDS[device]).run() for sample in SAMPLES.values()]
    return [tensor.float().cpu().numpy().tobytes() for result in results for tensor in result]

if __name__ == "__main__":
    device = sys.argv[1]
    # The very first use of the package is inside a compiled function.
    choose = torch.compile(lambda x: rl.grouped_topk(x, top_k=1).ids, fullgraph=True, backend="eager")
    assert choose(torch.eye(4, device=device)).flatten().tolist() == [0, 1, 2, 3]
    # PyTorch itself can't use CUDA or its thread pool after a fork.
    torch.set_num_threads(1)
    expected = run_all(device)
    for method in ("fork", "spawn") if device == "cpu" else ("spawn",):
        with multiprocessing.get_context(method).Pool(1, torch.set_num_threads, (1,)) as pool:
            assert pool.apply_async(run_all, (device,)).get(200) == expected, method
"""


def test_a_new_process_and_its_workers(backend, tmp_path):
    (script := tmp_path / "workers.py").write_text(NEW_PROCESS)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, script, backend.device]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_lazily_negated_view_is_read_as_its_values(backend):
    logits = torch.randn(5, 16, device=backend.device)
    view = torch.complex(logits, logits).conj().imag
    assert same_bits(rl.grouped_topk(view, top_k=2), rl.grouped_topk(-logits, top_k=2))


def test_a_soft_cap_too_large_for_fp32_arithmetic_is_refused(backend):
    with pytest.raises(ValueError, match=r"softcap: .*None"):
        SAMPLES["prefill"](6).on(backend).but(softcap=torch.finfo(torch.float32).max).run()


def test_saved_programs_find_the_fp8_scales_by_name(backend):
    """`torch.export.load` matches a saved call's arguments to the schema by name."""
    names = [argument.name for argument in torch.ops.ridgeline.fp8_qkv_projection.default._schema.arguments]
    assert {"q_scale", "k_scale", "v_scale"} <= set(names)
