"""Folders of problems: here, after an interruption, and on Ray."""

import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from evaluate import kit
from ridgeline.evaluate import cluster

# On its second workload it notes its process id and hangs, unless that has happened before.
HANGS_ONCE = """
    import os, pathlib, time
    def run(x, y):
        note = pathlib.Path({note!r})
        if len(x) == 2 and not note.exists():
            note.with_suffix(".new").write_text(str(os.getpid()))
            note.with_suffix(".new").rename(note)
            time.sleep(600)
        print("GPU", os.environ.get("CUDA_VISIBLE_DEVICES"))
        return x * 2 + y
"""

HEAD = """
import sys, ray
context = ray.init("local", num_cpus=1, num_gpus=1, include_dashboard=False, _node_ip_address="127.0.0.1",
                   object_store_memory=80 << 20, _temp_dir=sys.argv[1])
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


def start(*arguments, environment=None):
    command = [sys.executable, "-m", "ridgeline", "eval", *map(str, arguments), "--no-record"]
    environment = (environment or os.environ) | {"PYTHONPATH": str(kit.ROOT / "src")}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def write_dataset(tmp_path):
    workloads = [kit.workload(1), kit.workload(2)]
    for name in "ab":
        code = HANGS_ONCE.format(note=str(tmp_path / "pid")) if name == "b" else kit.HONEST
        kit.write(tmp_path / "set" / name, code, kit.definition(name=name), workloads)
    return tmp_path / "set"


def wait_for_the_hang(tmp_path, command):
    while not (tmp_path / "pid").exists():
        assert command.poll() is None, command.communicate()
        time.sleep(0.05)
    return psutil.Process(int((tmp_path / "pid").read_text()))


def assert_all_end(processes):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(is_running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_every_problem_runs_and_the_summary_counts_them(tmp_path):
    kit.write(tmp_path / "L1" / "good")
    kit.write(tmp_path / "L1" / "wrong", "def run(x, y): return x")
    (kit.write(tmp_path / "L2" / "damaged") / "workload.jsonl").write_text('{"uuid')
    result = kit.evaluate(tmp_path)
    assert (result.code, result.statuses) == (1, ["PASSED", "INCORRECT_NUMERICAL"])
    assert "damaged/workload.jsonl:1: not JSON" in result.messages
    assert "[2/2] L1/wrong: 0 of 1 passed; INCORRECT_NUMERICAL: out[" in result.messages
    assert "1 of 3 problems passed (1 of 2 workloads); 1 could not be read." in result.messages
    for name in ("good", "wrong"):
        (tmp_path / "L1" / name / "mine.py").write_text(kit.HONEST)
    kit.evaluate(tmp_path / "L1", "--solution", "mine.py").assert_passed()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_process_and_resumes(tmp_path, ending):
    dataset, output = write_dataset(tmp_path), tmp_path / "traces.jsonl"
    command = start(
        dataset, "-o", output, "--device", "cpu", environment=os.environ | {"TMPDIR": str(tmp_path)}
    )
    wait_for_the_hang(tmp_path, command)
    family = psutil.Process(command.pid).children(recursive=True)
    command.send_signal(ending)
    messages = command.communicate()[1]
    assert_all_end(family)
    assert not list(tmp_path.glob("ridgeline-eval-*"))
    assert "Traceback" not in messages
    assert command.returncode == (130 if ending == signal.SIGINT else -ending)
    before = [json.loads(line) for line in output.read_text().splitlines()]
    assert len(before) == 3

    (dataset / "a" / "solution.py").write_text(f"# edited\n{kit.HONEST}")
    resumed = kit.evaluate(dataset, "-o", output)
    resumed.assert_passed()
    assert [trace in resumed.traces for trace in before] == [False, False, True]
    assert len(output.read_text().splitlines()) == len(resumed.traces) == 4
    assert "Resuming" not in kit.evaluate(dataset).messages


@pytest.mark.parametrize(
    ("python", "advice"), [((3, 14), "pip install ray"), ((3, 15), "no build for Python 3.15")]
)
def test_without_ray_it_says_what_to_install(tmp_path, monkeypatch, python, advice):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setattr(cluster, "sys", SimpleNamespace(version_info=python, stderr=sys.stderr))
    result = kit.evaluate(kit.write(tmp_path), "--ray", "auto")
    assert (result.code, advice in result.messages) == (1, True)


@pytest.mark.parametrize("address", ["local", "auto"])
def test_it_never_starts_a_ray_cluster(tmp_path, monkeypatch, address):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    result = kit.evaluate(kit.write(tmp_path), "--ray", address)
    assert (result.code, "joins a running cluster" in result.messages) == (1, True)


@pytest.fixture
def ray_environment():
    """Keeps Ray on loopback and silent."""
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs Ray")
    with tempfile.TemporaryDirectory() as home:  # short, since it holds Unix sockets
        # Without this file Ray asks the clouds' metadata servers where it is, even with usage stats off.
        with open(f"{home}/ray_bootstrap_config.yaml", "w") as file:  # noqa: PTH123
            file.write("provider: {type: local}\n")
        settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HOME": home}
        yield os.environ | settings | {"PYTHONPATH": str(kit.ROOT / "src")}


def test_ray_gives_each_job_a_gpu_and_retries_after_a_worker_is_killed(tmp_path, ray_environment):
    head = subprocess.Popen(
        [sys.executable, "-c", HEAD, ray_environment["HOME"]],
        env=ray_environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        command = start(write_dataset(tmp_path), "--json", "--ray", address, environment=ray_environment)
        worker = wait_for_the_hang(tmp_path, command).parent().parent()
        assert worker in psutil.Process(head.pid).children(recursive=True)
        family = worker.children(recursive=True)
        worker.kill()
        traces, messages = command.communicate(timeout=120)
        assert_all_end(family)
    finally:
        head.communicate()
    result = kit.Result(command.returncode, list(map(json.loads, traces.splitlines())), messages)
    result.assert_passed()
    assert len(result.traces) == 4
    assert "GPU 0" in result.log
    assert "2 of 2 problems passed" in messages


def test_a_ray_address_where_nothing_listens_is_one_line(tmp_path, ray_environment):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        command = start(kit.write(tmp_path), "--ray", address, environment=ray_environment)
        messages = command.communicate(timeout=60)[1]
    assert (command.returncode, messages.count("\n")) == (1, 1)
    assert f"no Ray cluster at {address}" in messages
