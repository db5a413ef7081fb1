"""The evaluator on a GPU."""

import shutil

import pytest
import torch

from evaluate import kit
from ridgeline.bench import catalog

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SIDE_STREAM = """
    side = torch.cuda.Stream()

    def run(x, y, out):
        if {waits}:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.add(y, x, alpha=2, out=out)
        if {joins}:
            torch.cuda.current_stream().wait_stream(side)
"""

CUDA_SOURCE = """
#include <cuda_runtime.h>

__global__ void axpy(const float* x, const float* y, float* out, long count) {
    long i = blockIdx.x * 256L + threadIdx.x;
    if (i < count) out[i] = 2 * x[i] + y[i];
}

void launch(long x, long y, long out, long count) {
    axpy<<<(count + 255) / 256, 256>>>((const float*)x, (const float*)y, (float*)out, count);
}
"""

# Without PyTorch's headers, which take a minute to compile.
BINDING = """
#include <pybind11/pybind11.h>
namespace py = pybind11;

void launch(long x, long y, long out, long count);
static long ask(py::object tensor, const char* method) { return tensor.attr(method)().cast<long>(); }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
    m.def("run", [](py::object x, py::object y, py::object out) {
        launch(ask(x, "data_ptr"), ask(y, "data_ptr"), ask(out, "data_ptr"), ask(out, "numel"));
    });
}
"""


def test_cuda_triton_solution_is_timed_from_its_kernels():
    result = kit.evaluate(kit.EXAMPLE, "--solution", kit.EXAMPLE / "triton_kernel.py", device="cuda")
    result.assert_passed()
    for evaluation in result.evaluations:
        assert "interpreter" not in evaluation["environment"]["hardware"]
        assert 0 < evaluation["performance"]["latency_ms"] < evaluation["performance"]["reference_latency_ms"]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_cuda_cpp_solution_builds_and_passes(tmp_path):
    code = kit.solution({"binding.cpp": BINDING, "kernel.cu": CUDA_SOURCE}, "cuda_cpp")
    kit.evaluate(kit.write(tmp_path, code), device="cuda").assert_passed()


@pytest.mark.parametrize(("waits", "joins"), [(False, False), (True, False), (True, True)])
def test_cuda_side_stream_passes_only_if_it_is_joined(tmp_path, waits, joins):
    folder = kit.write(
        tmp_path, SIDE_STREAM.format(waits=waits, joins=joins), workloads=[kit.workload(65536)]
    )
    result = kit.evaluate(folder, device="cuda")
    assert result.statuses == ["PASSED" if joins else "INCORRECT_NUMERICAL"], result.log + result.messages


def test_cuda_fault_spares_the_next_workload(tmp_path):
    code = """
        def run(x, y):
            return x[torch.full((len(x),), 1 << 30, device=x.device)] if len(x) == 1 else x * 2 + y
    """
    result = kit.evaluate(
        kit.write(tmp_path, code, workloads=[kit.workload(1), kit.workload(2)]), device="cuda"
    )
    assert result.statuses == ["RUNTIME_ERROR", "PASSED"], result.log + result.messages


@pytest.mark.parametrize("suite", catalog.exportable())
def test_cuda_our_solution_passes(tmp_path, suite):
    if suite == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    kit.evaluate(kit.export_without_ridgeline(suite, tmp_path), device="cuda").assert_passed()
