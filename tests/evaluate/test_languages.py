"""Python, Triton and C++ solutions on a CPU, and references written for CUDA."""

import importlib.util
import shutil

import pytest

from evaluate import kit

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")

TWO_OUTPUTS = kit.definition(
    "def run(x, y): return {'total': float(x.sum()), 'out': x + y}",
    outputs={"out": kit.tensor("rows", "width"), "total": {"shape": None, "dtype": "float32"}},
)


@pytest.mark.parametrize(
    "code",
    [
        "def run(x, y): return x + y, x.sum().item()",
        "def run(x, y): return {'total': x.sum(), 'out': x + y}",
        "def run(x, y, out, total): out += x + y; total += x.sum()",
    ],
)
def test_outputs_are_returned_or_written_to_zeroed_destinations(tmp_path, code):
    kit.evaluate(kit.write(tmp_path, code, TWO_OUTPUTS, [kit.workload(0), kit.workload(3)])).assert_passed()


def test_sources_import_each_other(tmp_path):
    files = {"pkg/main.py": "from .add import run", "pkg/add.py": "def run(x, y, out): out.copy_(x * 2 + y)"}
    kit.evaluate(kit.write(tmp_path / "json", kit.solution(files))).assert_passed()
    folder = kit.write(tmp_path / "plain")
    (folder / "random.py").write_text("from solution import run")
    kit.evaluate(folder, "--solution", folder / "random.py").assert_passed()


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("def run(x, y): return x.T", "INCORRECT_SHAPE", "expected shape [8, 64], got [64, 8]"),
        ("def run(x, y): return x.half()", "INCORRECT_DTYPE", "expected float32, got float16"),
        ("def run(x, y): return x / 0 * 0", "INCORRECT_NUMERICAL", "got nan"),
        ("def run(x, y): pass", "RUNTIME_ERROR", "expected a tensor for out, got NoneType"),
        ("def run(x, y): return x, y", "RUNTIME_ERROR", "expected 1 outputs"),
        ("def run(x, y) pass", "COMPILE_ERROR", "solution.py, line 2"),
        ("def walk(x, y): pass", "COMPILE_ERROR", "no function named run"),
        ("def run(x): pass", "COMPILE_ERROR", "expected run(x, y) or run(x, y, out), got run(x)"),
        ("def run(x, y): raise ValueError('at 3:4:\\n source\\n why')", "RUNTIME_ERROR", "at 3:4: ... why"),
        ("import a_missing_library", "RUNTIME_ERROR", "needs the Python module a_missing_library"),
        (kit.solution({"k.py": kit.HONEST}), "RUNTIME_ERROR", "destination_passing_style"),
        (kit.solution({"k.py": ""}, "cute_dsl"), "RUNTIME_ERROR", "needs an NVIDIA GPU for cute_dsl"),
        (kit.solution({"k.cu": ""}, "cuda_cpp"), "RUNTIME_ERROR", "needs an NVIDIA GPU and nvcc"),
    ],
)
def test_a_failure_names_its_cause(tmp_path, code, status, words):
    kit.evaluate(kit.write(tmp_path, code)).assert_failed(status, words)


def test_a_reference_gets_cudas_topk_order_and_division(tmp_path):
    problem = kit.definition(
        """
        def run(x, y):
            assert x.is_cuda and torch.ones(1, device="cuda:0").cuda().to("cuda").item()
            ties = torch.tensor([1.0, 5, 3, 9, 3, float("nan"), 0], device="cuda")
            assert ties.topk(4, sorted=False).indices.tolist() == [1, 3, 5, 2]
            assert ties.topk(3, largest=False, sorted=False).indices.tolist() == [0, 6, 2]
            assert ties.topk(3).indices.tolist() == [5, 3, 1]
            return torch.topk(x, 4, sorted=False).indices, x / 448, y.clone().div_(448), x / y
        """,
        outputs={"ids": kit.tensor("rows", "4", dtype="int64")}
        | dict.fromkeys("abc", kit.tensor("rows", "width")),
    )
    code = """
        def run(x, y):
            best = x.argsort(descending=True)[:, :4]
            ids = torch.cat([best[:, :3].sort().values, best[:, 3:]], 1)
            return ids, x * (1 / 448), y * (1 / 448), torch.from_numpy(x.numpy() / y.numpy())
    """
    exact = kit.workload(tolerance={"max_atol": 0, "max_rtol": 0, "required_matched_ratio": 1})
    kit.evaluate(kit.write(tmp_path, code, problem, [exact])).assert_passed()


def test_a_reference_may_multiply_in_nvfp4(tmp_path):
    problem = kit.definition(
        """
        def tiled(scales):
            row, column = torch.meshgrid(*map(torch.arange, scales.shape), indexing="ij")
            at = 512 * (row // 128 * 2 + column // 4) + row % 32 * 16 + row % 128 // 32 * 4 + column % 4
            return torch.zeros(2048).index_put_((at,), scales.float()).to(scales.dtype)

        def run(a, b, sa, sb):
            one, eye = torch.tensor(2.0), torch.eye(16).to(sa.dtype)
            assert torch._scaled_mm(eye, eye.T, one, one, out_dtype=torch.float32).trace() == 64
            return torch._scaled_mm(a, b.T, tiled(sa), tiled(sb), out_dtype=torch.float32)
        """,
        inputs={name: kit.tensor("rows", "96", dtype="float4_e2m1fn_x2") for name in "ab"}
        | {name: kit.tensor("rows", "6", dtype="float8_e4m3fn") for name in ("sa", "sb")},
        outputs={"out": kit.tensor("rows", "rows")},
    )
    code = """
        def widen(packed, scales):
            codes = torch.stack([packed.view(torch.uint8) % 16, packed.view(torch.uint8) // 16], 2).flatten(1)
            sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes.long() % 8]
            return sizes.where(codes < 8, -sizes) * scales.float().repeat_interleave(16, 1)

        def run(a, b, sa, sb): return widen(a, sa) @ widen(b, sb).T
    """
    kit.evaluate(kit.write(tmp_path, code, problem, [kit.workload(130)])).assert_passed()


def test_a_product_with_block_scales_says_that_it_needs_a_gpu(tmp_path):
    code = """
        def run(x, y):
            a = torch.ones(256, 256).to(torch.float8_e4m3fn)
            torch._scaled_mm(a, a.T, torch.ones(256, 2), torch.ones(2, 2), out_dtype=torch.bfloat16)
    """
    kit.evaluate(kit.write(tmp_path, code)).assert_failed("RUNTIME_ERROR", "needs an NVIDIA GPU")


@needs_triton
def test_triton_is_interpreted_with_a_gpus_bf16_and_fp8(tmp_path):
    spec = kit.tensor("rows", "width", dtype="bfloat16")
    problem = kit.definition(
        """
        def run(x, y):
            z = x * y + 0.5
            narrow = z.to(torch.float8_e4m3fn).float() + z.to(torch.float8_e5m2).float()
            return (narrow + x.float().sum(1, keepdim=True).bfloat16() + y.float().tanh()).bfloat16()
        """,
        inputs={"x": spec, "y": spec},
        outputs={"out": spec},
    )
    code = """
        import triton
        import triton.language as tl
        from triton.language.extra import libdevice

        @triton.autotune([triton.Config({"N": 64}, num_warps=warps) for warps in (1, 2)], key=[])
        @triton.jit
        def kernel(x_rows, y_rows, out, rows, N: tl.constexpr):
            for row in range(tl.program_id(0), rows, tl.num_programs(0)):
                at = row.to(tl.int64) * N + tl.arange(0, N)
                x, y = tl.load(x_rows + at), tl.load(y_rows + at)
                z = x * y + 0.5
                narrow = z.to(tl.float8e4nv).to(tl.float32) + z.to(tl.float8e5).to(tl.float32)
                tl.store(out + at, narrow + tl.sum(x) + libdevice.tanh(y.to(tl.float32)))

        def run(x, y):
            assert x.is_cuda and torch.cuda.is_available()
            out = torch.empty(x.shape, dtype=x.dtype, device="cuda")
            with torch.cuda.device(x.device):
                kernel[(torch.cuda.get_device_properties(0).multi_processor_count,)](x, y, out, len(x))
            return out
    """
    exact = kit.workload(11, tolerance={"max_atol": 0, "max_rtol": 0})
    result = kit.evaluate(kit.write(tmp_path, code, problem, [exact]))
    result.assert_passed()
    [evaluation] = result.evaluations
    assert "interpreter" in evaluation["environment"]["hardware"]
    assert "meaningless" in evaluation["log"]
    assert evaluation["performance"]["speedup_factor"] == 0


@needs_triton
def test_gluon_says_that_it_needs_a_gpu(tmp_path):
    code = """
        from triton.experimental import gluon

        @gluon.jit
        def kernel(x):
            pass

        def run(x, y): kernel[(1,)](x)
    """
    kit.evaluate(kit.write(tmp_path, code)).assert_failed("RUNTIME_ERROR", "needs an NVIDIA GPU")


# Python's own API, since PyTorch's headers take most of a minute to compile.
CPP = """
#include <Python.h>
#include "include/factor.h"

static long ask(PyObject* args, int index, const char* method) {
    return PyLong_AsLong(PyObject_CallMethod(PyTuple_GetItem(args, index), method, nullptr));
}

static PyObject* run(PyObject*, PyObject* args) {
    float *x = (float*)ask(args, 0, "data_ptr"), *y = (float*)ask(args, 1, "data_ptr");
    float* out = (float*)ask(args, 2, "data_ptr");
    for (long i = ask(args, 0, "numel"); i--;) out[i] = FACTOR * x[i] + y[i];
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"run", run, METH_VARARGS}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "benchmark_kernel", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_benchmark_kernel() { return PyModule_Create(&module); }
"""


@needs_compiler
def test_cpp_builds_with_its_headers_and_flags(tmp_path):
    files = {"main.cpp": CPP, "include/factor.h": "#define FACTOR TWO\n"}
    code = kit.solution(files, "cuda_cpp", compile_options={"cflags": ["-DTWO=2"]})
    kit.evaluate(kit.write(tmp_path, code)).assert_passed()


@needs_compiler
def test_a_compile_error_or_timeout_is_every_workloads_trace(tmp_path):
    code = kit.solution({"main.cpp": "int broken = undeclared;"}, "cuda_cpp")
    folder = kit.write(tmp_path, code, workloads=[kit.workload(1), kit.workload(2)])
    result = kit.evaluate(folder)
    result.assert_failed("COMPILE_ERROR")
    assert [e["log"].startswith("main.cpp:1:") for e in result.evaluations] == [True, True]
    kit.evaluate(folder, "--compile-timeout", 0.01).assert_failed("TIMEOUT", "--compile-timeout")
