"""`ridgeline solution`."""

import ast
import json
import sys

import pytest

from evaluate import kit
from ridgeline.bench import catalog
from ridgeline.bench.export import sources
from ridgeline.bench.suites import SUITES
from ridgeline.evaluate import sol_format
from ridgeline.evaluate.job import EvalJob, Options, Overrides


@pytest.mark.parametrize("suite", catalog.exportable())
def test_our_solution_passes_where_ridgeline_cannot_be_imported(tmp_path, suite):
    pytest.importorskip("triton")
    result = kit.evaluate(kit.export_without_ridgeline(suite, tmp_path))
    result.assert_passed()
    assert not result.messages


def test_the_blocker_does_block(tmp_path):
    folder = kit.export_without_ridgeline("qkv", tmp_path)
    document = json.loads((folder / "solution.json").read_text())
    document["sources"][0]["content"] += "import ridgeline.ops\n"
    (folder / "solution.json").write_text(json.dumps(document))
    kit.evaluate(folder).assert_failed("RUNTIME_ERROR", "needs the Python module ridgeline")


@pytest.mark.parametrize("suite", catalog.exportable())
def test_the_full_problem_has_every_case_and_needs_only_torch_and_triton(tmp_path, suite):
    assert kit.command("solution", suite, "-o", tmp_path / "ours.json", "--problem", tmp_path).exit_code == 0
    job = EvalJob.read(tmp_path, Overrides(solution=tmp_path / "ours.json"), Options(), pytest.fail)
    assert len(job.workloads) == len(SUITES[suite].full)
    for text in [
        job.definition.reference,
        *(s.content for s in job.solution.sources if s.path.endswith(".py")),
    ]:
        assert text  # SOL-ExecBench refuses an empty source
        foreign = set(sol_format.imported_modules(text)) - sys.stdlib_module_names
        assert foreign <= {"torch", "triton", "ridgeline_kernels"}
    names = [node.name for node in ast.parse(job.definition.reference).body if hasattr(node, "name")]
    assert len(names) == len(set(names))


def test_the_full_problem_draws_the_suites_lengths(tmp_path):
    kit.command("solution", "prefill", "--problem", tmp_path)
    job = EvalJob.read(tmp_path, Overrides(), Options(), pytest.fail)
    reference = {}
    exec(job.definition.reference, reference)
    for workload, case in zip(job.workloads, SUITES["prefill"].full, strict=True):
        indptr = reference["draw_indptr"](workload.axes["len_indptr"] - 1, workload.axes["total_q"], "cpu")
        assert tuple(indptr.diff().tolist()) == case.q_lens


def test_sources_follow_relative_imports_and_carry_tables(tmp_path, monkeypatch):
    files = {
        "a/entry.py": "from ..b import tables\n",
        "b/__init__.py": "from . import unused\n",
        "b/unused.py": "",
        "b/tables.py": "def late():\n    from .c import name\n",
        "b/c/__init__.py": "name = 1\n",
        "b/measured/h100.json": "{}",
    }
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.setattr(sources, "ROOT", tmp_path)
    found = sources.as_package(tmp_path / "a/entry.py", "p")
    assert set(found) == {f"p/{path}" for path in {*files, "__init__.py", "a/__init__.py"} - {"b/unused.py"}}
    assert "unused" not in found["p/b/__init__.py"]


def test_someone_elses_problem_is_not_overwritten(tmp_path):
    before = (kit.write(tmp_path) / "definition.json").read_text()
    done = kit.command("solution", "qkv", "--problem", tmp_path)
    assert (done.exit_code, (tmp_path / "definition.json").read_text()) == (2, before)
    assert "is not Ridgeline's" in done.stderr


def test_without_a_file_it_prints_the_solution_and_refuses_an_unknown_suite():
    assert json.loads(kit.command("solution", "mla").stdout)["definition"].startswith("018_")
    assert "choose from prefill" in kit.command("solution", "gemm").stderr
