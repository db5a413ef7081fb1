"""`ridgeline eval` on one problem: its traces, table, limits and exit codes."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from evaluate import kit
from ridgeline.evaluate import eval_records, session
from ridgeline.evaluate.job import EvalJob, Options, Overrides


def test_a_trace_has_sol_execbenchs_keys(tmp_path):
    problem = kit.definition("def run(x, y, k): return x * k + y")
    problem["inputs"]["k"] = {"shape": None, "dtype": "float32"}
    workload = kit.workload(inputs={"k": {"type": "scalar", "value": 2}})
    folder = kit.write(tmp_path, "def run(x, y, k): return x * 2 + y", problem, [workload])
    (tmp_path / "out.jsonl").write_text("an older run\n")
    result = kit.evaluate(folder, "-o", tmp_path / "out.jsonl")
    result.assert_passed()
    assert [json.loads((tmp_path / "out.jsonl").read_text())] == result.traces
    [trace] = result.traces
    evaluation = trace.pop("evaluation")
    tolerance = {"max_atol": 0.01, "max_rtol": 0.01, "required_matched_ratio": 0.99, "max_error_cap": None}
    filled = workload | {"tolerance": tolerance | {"allow_negative_inf": False}}
    assert trace == {"definition": "axpy", "solution": "solution", "workload": filled}
    assert list(evaluation) == ["status", "environment", "timestamp", "log", "correctness", "performance"]
    assert "torch" in evaluation["environment"]["libs"]
    errors = {"max_relative_error": 0, "max_absolute_error": 0, "has_nan": False, "has_inf": False}
    assert evaluation["correctness"] == errors | {"extra": None}
    times = evaluation["performance"]
    assert times["speedup_factor"] == pytest.approx(times["reference_latency_ms"] / times["latency_ms"])


def test_the_config_sets_the_calls_and_the_seed(tmp_path):
    code = "def run(x, y):\n    print(float(x[0, 0]), x.data_ptr() % 4096)\n    return x * 2 + y"
    config = {"warmup_runs": 2, "iterations": 20, "benchmark_reference": False, "seed": 5}
    folder = kit.write(tmp_path, code, config=config)
    first, second = (kit.evaluate(folder) for _ in range(2))
    assert first.evaluations[0]["performance"]["reference_latency_ms"] == 0
    values, offsets = zip(*(line.split() for line in first.log.splitlines()[1:]), strict=True)
    assert (len(values), len(set(values[:10])), len(set(values[12:]))) == (32, 10, 20)
    assert len(set(offsets)) > 1
    assert all(int(offset) % 256 == 0 for offset in offsets)
    assert [value in second.log for value in values] == [True] * 12 + [False] * 20


def test_a_crash_a_hang_and_a_memory_hog_spare_the_other_workloads(tmp_path):
    code = f"""
        import ctypes, subprocess, time
        def run(x, y):
            if len(x) == 1:
                ctypes.string_at(0)
            if len(x) == 2:
                daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
                open({str(tmp_path / "pid")!r}, "w").write(str(daemon.pid))
                time.sleep(600)
            if len(x) == 3:
                hoard = [bytearray(b"1") * 2**24 for _ in range(200)]
            return x * 2 + y
    """
    folder = kit.write(tmp_path, code, workloads=[kit.workload(rows) for rows in (1, 3, 4)])
    result = kit.evaluate(folder, "--memory-limit", 1)
    assert (result.code, result.statuses) == (1, ["RUNTIME_ERROR", "RUNTIME_ERROR", "PASSED"])
    assert "Segmentation fault" in result.evaluations[0]["log"]
    assert "--memory-limit" in result.evaluations[1]["log"]

    result = kit.evaluate(
        kit.write(tmp_path, code, workloads=[kit.workload(2), kit.workload(4)]), "--timeout", 4
    )
    assert (result.code, result.statuses) == (1, ["TIMEOUT", "PASSED"])
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_a_workload_too_large_is_refused_before_it_is_allocated(tmp_path):
    result = kit.evaluate(kit.write(tmp_path, workloads=[kit.workload(2**60), kit.workload(2)]))
    assert result.statuses == ["RUNTIME_ERROR", "PASSED"]
    assert "GiB of memory" in result.log


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "unlimited").write_text("max\n")
    (tmp_path / "limit").write_text(f"{2**30}\n")
    monkeypatch.setattr(session, "CONTAINER_LIMITS", [tmp_path / "unlimited", tmp_path / "limit"])
    result = kit.evaluate(kit.write(tmp_path, workloads=[kit.workload(2**19)]))
    result.assert_failed("RUNTIME_ERROR", "0.8 GiB is available")


@pytest.mark.parametrize("fault", ["1 / 0", "__import__('os').abort()"])
def test_a_broken_reference_is_not_the_solutions_fault(tmp_path, fault):
    problem = kit.definition(f"def run(x, y): return {fault} if len(x) == 1 else x * 2 + y")
    result = kit.evaluate(kit.write(tmp_path, problem=problem, workloads=[kit.workload(1), kit.workload(2)]))
    assert (result.code, result.statuses) == (1, ["INVALID_REFERENCE", "PASSED"])


def test_locked_clocks_must_be_vouched_for(tmp_path, monkeypatch):
    monkeypatch.delenv("SOL_EXECBENCH_CLOCKS_LOCKED", raising=False)
    kit.evaluate(kit.write(tmp_path), "--lock-clocks").assert_failed("RUNTIME_ERROR", "CLOCKS_LOCKED")
    monkeypatch.setenv("SOL_EXECBENCH_CLOCKS_LOCKED", "1")
    kit.evaluate(tmp_path, "--lock-clocks").assert_passed()


def test_the_staging_folder_is_kept_only_on_request(tmp_path):
    folder = kit.write(tmp_path, f"print(__file__)\n{kit.HONEST}")
    assert not Path(kit.evaluate(folder).log.splitlines()[1]).parents[1].exists()
    result = kit.evaluate(folder, "--keep-staging")
    staging = Path(result.messages.split()[-1])
    assert (staging / "solution" / "solution.py").is_file()
    shutil.rmtree(staging)


def test_exit_codes_for_bad_arguments(tmp_path):
    folder = kit.write(tmp_path / "problem")
    for arguments in (
        ["--frobnicate"],
        ["--solution", "absent.py"],
        ["--config", "absent"],
        ["--timeout", "0"],
    ):
        assert kit.evaluate(folder, *arguments).code == 2
    assert kit.evaluate(tmp_path / "absent").code == 2
    for result, words in [
        (kit.evaluate(), "no problem folder"),
        (kit.evaluate(folder, device="tpu"), "no device 'tpu'"),
        (kit.evaluate(folder, "-o", folder / "workload.jsonl"), "one of the inputs"),
    ]:
        assert (result.code, result.messages.count("\n")) == (1, 1)
        assert words in result.messages
    files = [
        f"--{name}={next(folder.glob(name + '.*'))}"
        for name in ("definition", "workload", "solution", "config")
    ]
    kit.evaluate(*files).assert_passed()


def test_the_table_shows_a_solutions_text_as_text(tmp_path):
    folder = kit.write(tmp_path, "def run(x, y): raise ValueError('[/red]\\x1b[2J')")
    done = kit.command("eval", folder, "--no-record")
    assert (done.exit_code, done.stdout) == (1, "")
    assert "ValueError: [/red] [2J" in done.stderr


def test_a_log_shows_only_the_solutions_own_frames(tmp_path):
    result = kit.evaluate(kit.write(tmp_path, "def run(:"))
    result.assert_failed("COMPILE_ERROR", "def run(:")
    assert "importlib" not in result.log


def test_runs_are_recorded_unless_told_otherwise(tmp_path):
    folder = kit.write(tmp_path)
    kit.command("eval", folder, "--no-record")
    assert not (tmp_path / "index.db").exists()
    assert "Recorded" in kit.command("eval", folder).stderr
    runs = json.loads(kit.command("index", "runs", "--json").stdout)
    assert sorted((run["status"], run["latencyNs"] > 0) for run in runs) == [("passed", True)] * 2


def test_the_index_keeps_the_warning_that_the_machine_was_busy(tmp_path):
    job = EvalJob.read(kit.write(tmp_path), Overrides(), Options("cpu"), pytest.fail)
    [outcome] = session.evaluate(job)
    outcome.machine.warning = "the load average is 9"
    shown = [
        kit.command("index", "show", digest).stdout for digest in eval_records.record(job, [outcome], None)
    ]
    assert ["the load average is 9" in text for text in shown] == [True, True]


def test_the_manuals_commands_do_what_it_says(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    shutil.copytree(kit.ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```sh\n(.*?)```", (kit.ROOT / "docs" / "evaluation.md").read_text(), re.DOTALL)
    lines = [line for block in blocks for line in block.splitlines() if "--ray" not in line]
    assert len(lines) > 5
    for line in lines:
        program, *arguments = shlex.split(line, comments=True)
        done = kit.command(*arguments)
        assert (program, done.exit_code) == ("ridgeline", int("# fails" in line)), line + done.stderr


def test_other_commands_import_none_of_the_evaluators_libraries():
    code = (
        "import sys; sys.path.insert(0, sys.argv[1]); sys.modules.update(pydantic=None, safetensors=None); "
        "import ridgeline.cli, ridgeline.bench.runner, ridgeline.bench.export.sol_files"
    )
    subprocess.run([sys.executable, "-c", code, kit.ROOT / "src"], check=True)


def test_it_runs_on_a_python_built_without_memfd_create(tmp_path, monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    kit.evaluate(kit.write(tmp_path)).assert_passed()
