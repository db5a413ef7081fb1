"""SOL-ExecBench's rules for inputs."""

import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from evaluate import kit
from ridgeline.evaluate import inputs
from ridgeline.evaluate.emulate.fp4 import unpack_fp4
from ridgeline.evaluate.sol_format import Definition, Workload


def source(name, shape=("64", "64"), dtype="float32", description=None, op_type=None, **workload):
    spec = kit.tensor(*shape, dtype=dtype, description=description)
    definition = Definition(**kit.definition(f"def run({name}): pass", inputs={name: spec}, op_type=op_type))
    return inputs.WorkloadInputs(
        definition, Workload(**kit.workload(**workload)), torch.device("cpu"), [Path()], None
    )


def draw(name, **options):
    torch.manual_seed(0)
    return source(name, **options).draw()[0]


def spans(low, high):
    return lambda x: low <= x.min() < low + (high - low) / 8 and high - (high - low) / 8 < x.max() <= high


def has_deviation(expected):
    return lambda x: abs(x.std() / expected - 1) < 0.1


def is_softmax(x):
    return x.min() > 0 and torch.allclose(x.sum(-1), torch.ones(64))


def is_causal(x):
    return torch.equal(x, torch.ones(64, 64).triu(1) * torch.finfo(x.dtype).min)


def is_binary(x):
    return x.unique().tolist() == [0, 1]


@pytest.mark.parametrize(
    ("name", "options", "holds"),
    [
        ("x", {}, has_deviation(1)),
        ("input_layernorm_weight", {}, lambda x: (x == 1).all()),
        ("norm2_bias", {}, lambda x: (x == 0).all()),
        ("attention_mask", {}, is_causal),
        ("m", {"description": "Causal attention mask"}, is_causal),
        ("attention_mask", {"shape": ("4", "64")}, is_binary),
        ("pad_mask", {"description": "0 or 1"}, is_binary),
        ("pad_mask", {}, has_deviation(1)),
        ("rope_cos", {}, lambda x: spans(-1, 1)(x) and x.mean() > 0.5),
        ("sin", {}, lambda x: spans(-1, 1)(x) and abs(x.mean()) < 0.1),
        ("ln_rstd2", {}, lambda x: x.min() >= 0.1),
        ("ln_variance2", {}, has_deviation(1)),
        ("A", {}, spans(-1, -0.001)),
        ("A_log", {}, spans(-5, -1)),
        ("g", {}, spans(-5, 0)),
        ("A_cumsum", {}, lambda x: spans(-0.1001, 0)(x.diff())),
        ("routing_weights", {}, is_softmax),
        ("p", {"description": "Softmax output"}, is_softmax),
        ("probs", {"op_type": "sampling"}, is_softmax),
        ("up_proj1", {}, has_deviation(1 / 8)),
        ("weight", {"shape": ("4096",)}, has_deviation(1)),
        ("weight", {"dtype": "float8_e4m3fn"}, lambda x: spans(-2, 2)(x.float())),
        ("x", {"dtype": "int8"}, spans(-128, 127)),
        ("x", {"dtype": "int32"}, spans(-1024, 1023)),
        ("x", {"dtype": "bool"}, is_binary),
        (
            "x",
            {"dtype": "float4_e2m1"},
            lambda x: x.shape == (64, 32) and has_deviation(1)(unpack_fp4(x)),
        ),
        ("x", {"shape": ("5000000",), "dtype": "bfloat16"}, has_deviation(1)),
        ("weight", {"shape": ("50000", "100")}, has_deviation(1 / 10)),
    ],
)
def test_rule(name, options, holds):
    assert holds(draw(name, **options))


def test_a_large_input_is_new_in_every_draw():
    large = source("x", shape=("5000000",))
    first = large.draw()[0].clone()
    assert (large.draw()[0] == first).float().mean() < 0.01


def test_a_damaged_safetensors_file_is_read_or_refused_by_name(tmp_path):
    path = tmp_path / "x.safetensors"
    stored = {"x": {"type": "safetensors", "path": str(path), "tensor_key": "x"}}
    values = torch.arange(8.0).view(2, 4)
    save_file({"x": values, "y": torch.ones(3)}, path)
    clean, generator, refusals = path.read_bytes(), random.Random(0), []
    for _ in range(300):
        start = generator.randrange(len(clean) - 44)  # in the header, since any bytes are valid values
        piece = generator.choice([b"", b"0", b"9", b'"', b"I", b"\xff", b"\0"])
        path.write_bytes(clean[:start] + piece + clean[start + 1 :])
        try:
            assert torch.equal(draw("x", shape=("2", "4"), inputs=stored), values)
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 200
    assert all(text.startswith(str(path)) for text in refusals)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 100\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        draw("x", inputs=stored)


def test_plain_float64_is_an_error():
    with pytest.raises(ValueError, match="float64"):
        draw("x", dtype="float64")


def test_custom_inputs_get_every_axis_and_keep_their_strides(tmp_path):
    reference = """
        def make(axes, device):
            wide = torch.randn(axes["rows"], axes["double"], device=device)
            return {"x": wide[:, 1::2], "y": torch.randn(1, 64).expand(axes["rows"], 64), "k": 3}
        def run(x, y, k): return x * k + y
    """
    problem = kit.definition(reference, custom_inputs_entrypoint="make")
    problem["axes"]["double"] = {"type": "expr", "expression": "2 * width"}
    problem["inputs"]["k"] = {"shape": None, "dtype": "int32"}
    code = """
        def run(x, y, k):
            assert (x.stride(), y.stride(), x.storage_offset(), type(k)) == ((128, 2), (0, 1), 0, int)
            return x * 3 + y
    """
    workload = kit.workload(inputs={name: {"type": "custom"} for name in "xyk"})
    kit.evaluate(kit.write(tmp_path, code, problem, [workload])).assert_passed()


def test_safetensors_are_found_checked_and_passed_on(tmp_path, monkeypatch):
    (tmp_path / "blobs").mkdir()
    save_file({"ones": torch.ones(8, 64)}, tmp_path / "blobs" / "x.safetensors")
    (tmp_path / "blobs" / "cut.safetensors").write_bytes(
        (tmp_path / "blobs" / "x.safetensors").read_bytes()[:99]
    )
    monkeypatch.setenv("FLASHINFER_TRACE_DIR", str(tmp_path / "blobs"))

    def stored(rows, file="x", key="ones"):
        source = {"type": "safetensors", "path": f"data/blobs/{file}.safetensors", "tensor_key": key}
        return kit.workload(rows, inputs={"x": source})

    workloads = [stored(8), stored(4), stored(8, key="twos"), stored(8, "absent"), stored(8, "cut")]
    result = kit.evaluate(kit.write(tmp_path / "problem", "def run(x, y): return y + 2", workloads=workloads))
    assert result.statuses == ["PASSED", *["INVALID_REFERENCE"] * 4]
    for words in (
        "expected float32 [4, 64], got float32 [8, 64]",
        "twos",
        "no data/blobs/absent",
        "cut.safetensors",
    ):
        assert words in result.log


@pytest.mark.parametrize("dtype", ["float8_e5m2", "float4_e2m1fn_x2", "bool", "int16"])
def test_narrow_dtypes_travel_both_ways(tmp_path, dtype):
    spec = kit.tensor("rows", "width", dtype=dtype)
    problem = kit.definition("def run(x, y): return x", inputs={"x": spec, "y": spec}, outputs={"out": spec})
    code = "def run(x, y): return x if len(x) == 8 else y"
    result = kit.evaluate(kit.write(tmp_path, code, problem, [kit.workload(8), kit.workload(9)]))
    assert result.statuses == ["PASSED", "INCORRECT_NUMERICAL"], result.log
