"""Reading a problem's files."""

import json
import random

import pytest

from evaluate import kit
from ridgeline.evaluate import expressions
from ridgeline.evaluate.job import EvalJob, Options, Overrides

FILES = ("definition.json", "workload.jsonl", "solution.json", "config.json")


def write(folder, **changes):
    workloads = [kit.workload(1), kit.workload(2, tolerance={"max_atol": 0.5})]
    defaults = {"code": kit.solution({"k.py": "def run():\n    pass\n"}), "workloads": workloads}
    return kit.write(folder, **defaults | changes)


def read(folder, warn=pytest.fail, **given):
    return EvalJob.read(folder, Overrides(**given), Options(), warn)


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("a * (b + 1)", 24),
        ("a / 4 * 2", 3),
        ("a // 4 + a % 4", 3),
        ("2 ** b", 8),
        ("-a + 7", 1),
        ("a * 0.5", 3),
    ],
)
def test_expression(expression, value):
    assert expressions.resolve(expression, {"a": 6, "b": 3}) == value


@pytest.mark.parametrize(
    "expression",
    [
        "__import__('os')",
        "a.real",
        "a if a else a",
        "'a'",
        "a +",
        "a / 4",
        "a // 0",
        "9**9**9**9",
        "(-a) ** 0.5",
        "1e999",
        "-" * 400 + "a /",
        "a\0",
    ],
)
def test_bad_expression(expression):
    with pytest.raises(ValueError, match=r"expected|not a|zero|large"):
        expressions.resolve(expression, {"a": 6})


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (
            "definition.json",
            '"value": 64',
            '"value": -1',
            ":9: axes.width.value: expected greater than or equal",
        ),
        ("definition.json", '"float32"', '"float33"', ":18: inputs.x.dtype: expected 'float64',"),
        ("definition.json", '"name": "axpy",', "", ":1: name: missing"),
        ("definition.json", '"axpy",', '"axpy"', ":3: not JSON at column 2"),
        (
            "definition.json",
            '"rows",',
            '"cols",',
            ":14: inputs.x.shape: expected an axis or a number, got 'cols'",
        ),
        ("definition.json", "run(x, y)", "run(y, x)", ":37: reference: expected run(x, y), got run(y, x)"),
        (
            "definition.json",
            '"type": "var"',
            '"type": "expr", "expression": "open(1)"',
            ":5: axes.rows.expression:",
        ),
        ("workload.jsonl", '"rows": 2', '"rows": "two"', ":2: axes.rows: expected a valid integer"),
        ("workload.jsonl", '"rows": 2', "", ":2: axes.rows: missing"),
        ("workload.jsonl", "{}", '{"x": {"type": "RANDOM"}}', ":1: inputs.x: expected a type among 'random'"),
        ("workload.jsonl", "0.5", "NaN", ":2: tolerance.max_atol: expected a finite number"),
        (
            "workload.jsonl",
            "{}",
            '{"x": {"type": "custom"}}',
            ":1: inputs.x: the definition has no custom_inputs",
        ),
        ("workload.jsonl", "{}", '{"x": {"type": "safetensors"}}', ":1: inputs.x.path: missing"),
        ("workload.jsonl", "{}", '{"x": {"type": "scalar", "value": []}}', ":1: inputs.x.value: expected a"),
        (
            "solution.json",
            '"path": "k.py"',
            '"path": "../k.py"',
            ":16: sources[0].path: expected a relative path",
        ),
        (
            "solution.json",
            '"path": "k.py"',
            '"path": "/tmp/k.py"',
            ":16: sources[0].path: expected a relative",
        ),
        ("solution.json", "k.py::run", "other.py::run", ":12: spec.entry_point: 'other.py' is not among"),
        ("solution.json", '"pytorch"', '"pytorch", "cuda_cpp"', ":6: spec.languages: Python and C++"),
        ("solution.json", '"mine"', '"\\ud800"', ":2: name: expected a valid string"),
        ("config.json", "{", "```json\n{", ":1: not JSON at column 1: Expecting value, got '```json'"),
        ("config.json", "6}", "", ":1: not JSON at column 34: Expecting value, got nothing"),
        ("workload.jsonl", "{", "[{", ":1: expected a whole workload on each line, got an array"),
        ("config.json", "6", "0", ":1: iterations: expected greater than or equal to 1, got 0"),
        ("config.json", "6", "[" * 100_000, ":1: nested too deeply"),
        ("config.json", "6", "9" * 5000, ":1: "),
    ],
    ids=lambda value: value[:24],
)
def test_a_fault_is_one_line_with_the_file_line_and_field(tmp_path, file, old, new, message):
    path = write(tmp_path) / file
    path.write_text(path.read_text().replace(old, new, 1))
    result = kit.evaluate(tmp_path)
    assert (result.code, result.traces, result.messages.count("\n")) == (1, [], 1)
    assert result.messages.startswith(f"error: {path}{message}")


def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(tmp_path):
    clean = read(write(tmp_path)).digest
    for name in FILES:
        path = tmp_path / name
        path.write_bytes(b"\xef\xbb\xbf\r\n" + path.read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert read(tmp_path).digest == clean


def test_a_python_solutions_extension_may_be_upper_case(tmp_path):
    (kit.write(tmp_path) / "solution.py").rename(tmp_path / "MINE.PY")
    kit.evaluate(tmp_path, "--solution", tmp_path / "MINE.PY").assert_passed()


def test_axes_resolve_as_in_sol_execbench(tmp_path):
    problem = kit.definition()
    problem["axes"] |= {"unused": {"type": "var"}, "spare": {"type": "expr", "expression": "rows - width"}}
    workloads = [kit.workload(axes={"rows": 2, "width": 3, "spare": 9})] * 2
    warnings = []
    job = read(write(tmp_path, problem=problem, workloads=workloads), warnings.append)
    assert job.definition.resolve(job.workloads[0].axes) == {"rows": 2, "width": 3, "spare": -1}
    assert [warning.partition(":1: ")[2] for warning in warnings] == [
        "axes.width: 3 replaces the definition's 64",
        "axes.spare: ignored, since its expression gives -1",
    ]
    problem["outputs"]["out"] = kit.tensor("spare")
    with pytest.raises(ValueError, match=r"jsonl:1: axes\.spare: expected a size from 0 up, got -1"):
        read(write(tmp_path, problem=problem, workloads=workloads))


def test_traces_never_replace_a_source_beside_the_solution(tmp_path):
    (write(tmp_path, code=kit.solution({"k.py": None})) / "k.py").write_text(kit.HONEST)
    result = kit.evaluate(tmp_path, "-o", tmp_path / "k.py")
    assert (result.code, (tmp_path / "k.py").read_text()) == (1, kit.HONEST)
    assert "one of the inputs" in result.messages


def test_a_safetensors_file_is_one_of_the_problems_files(tmp_path):
    source = {"type": "safetensors", "path": "x.safetensors", "tensor_key": "x"}
    blob = write(tmp_path, workloads=[kit.workload(inputs={"x": source})]) / "x.safetensors"
    blob.write_bytes(b"old")
    digest = read(tmp_path).digest
    blob.write_bytes(b"newer")
    assert read(tmp_path).digest != digest
    assert "one of the inputs" in kit.evaluate(tmp_path, "-o", blob).messages
    assert blob.read_bytes() == b"newer"


def test_an_indented_workload_is_told_to_take_one_line(tmp_path):
    (write(tmp_path) / "workload.jsonl").write_text(json.dumps(kit.workload(), indent=2))
    with pytest.raises(ValueError, match="jsonl:1: expected a whole workload on each line"):
        read(tmp_path)


def test_a_plain_solution_brings_the_packages_that_it_imports(tmp_path):
    files = {"ops/__init__.py": "", "ops/a.py": "from .b import run", "ops/b.py": "from leaf import run"}
    for name, content in (files | {"leaf.py": kit.HONEST, "unused/__init__.py": ""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(content)
    sources = read(kit.write(tmp_path, "from ops.a import run")).solution.sources
    assert {source.path for source in sources} == {"solution.py", "leaf.py", *files}
    kit.evaluate(tmp_path).assert_passed()


def test_unknown_keys_warn_once_and_are_left_out(tmp_path):
    tolerance = {"required_match_ratio": 0.5}
    warnings = []
    job = read(
        write(tmp_path, workloads=[kit.workload(n, tolerance=tolerance) for n in (1, 2)]), warnings.append
    )
    assert warnings == [
        f"{tmp_path / 'workload.jsonl'}:1: tolerance.required_match_ratio: unknown key, ignored; "
        "did you mean required_matched_ratio?"
    ]
    assert [w.tolerance.required_matched_ratio for w in job.workloads] == [0.99, 0.99]
    assert "required_match_ratio" not in job.workloads[1].model_dump_json()


def test_a_flood_of_warnings_is_cut_short(tmp_path):
    warnings = []
    read(write(tmp_path, problem=kit.definition(**{f"key{n}": n for n in range(500)})), warnings.append)
    assert (len(warnings), warnings[-1].endswith("further warnings are left out")) == (21, True)


def test_missing_content_comes_from_beside_the_json_but_not_through_a_link(tmp_path):
    folder = write(tmp_path / "problem", code=kit.solution({"k.py": None}))
    (tmp_path / "outside.py").write_text("private")
    (folder / "k.py").symlink_to(tmp_path / "outside.py")
    with pytest.raises(ValueError, match=r"sources\[0\]: no content"):
        read(folder)
    (folder / "k.py").unlink()
    (folder / "k.py").write_text("beside")
    assert read(folder).solution.sources[0].content == "beside"


@pytest.mark.parametrize("file", FILES)
def test_random_damage_is_read_or_refused_by_name(tmp_path, file):
    path = write(tmp_path) / file
    clean, generator, refusals = path.read_bytes(), random.Random(file), []
    pieces = [b"", b'"', b"null", b"[]", b"{}", b"-1", b"1e999", b"\xff", b"\0", b"\\u0000", b",", b"true"]
    for _ in range(300):
        start = generator.randrange(len(clean))
        path.write_bytes(clean[:start] + generator.choice(pieces) + clean[start + generator.randrange(8) :])
        try:
            read(tmp_path, lambda warning: None)
        except ValueError as error:
            refusals.append(str(error))
    assert refusals
    assert all(text.startswith(str(tmp_path)) and "\n" not in text for text in refusals)


@pytest.mark.parametrize("file", FILES)
def test_any_value_of_the_wrong_type_is_read_or_refused_by_name(tmp_path, file):
    def replaced(value, new):
        yield new
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            for member in replaced(value[key], new):
                yield (
                    value | {key: member}
                    if isinstance(value, dict)
                    else [*value[:key], member, *value[key + 1 :]]
                )

    path = write(tmp_path, workloads=[kit.workload(tolerance={"max_atol": 1})]) / file
    clean, refusals = json.loads(path.read_text()), []
    for new in (None, [], {}, "", "\0", -1, 0.5, {"type": []}):
        for damaged in replaced(clean, new):
            path.write_text(json.dumps(damaged))
            try:
                read(tmp_path, lambda warning: None)
            except ValueError as error:
                refusals.append(str(error))
    assert refusals
    assert all(text.startswith(str(tmp_path)) and "\n" not in text for text in refusals)
