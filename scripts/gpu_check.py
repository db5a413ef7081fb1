"""Run the GPU tests, compute-sanitizer and the benchmark from a bare checkout, within a time limit.

It installs nothing. A step that fails or runs out of time doesn't stop the others.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "src"))

from ridgeline.bench import catalog  # noqa: E402

# Each suite has a process of its own, since a fault on the device fails every later call in its process.
SUITES = catalog.names()
# Each step's share of the time; what one leaves over goes to those after it.
SHARES = {"tests": 15, "sanitizer": 8, **dict.fromkeys(SUITES, 5), "models": 6, "evaluator": 4}
TESTS = {
    "tests": ["tests/ops", "tests/backends/gpu", "tests/bench/test_tuner.py", "tests/measure/test_timers.py"],
    "sanitizer": ["tests/ops"],
    "models": ["tests/models"],
    "evaluator": ["tests/evaluate/test_cuda.py"],
}
GRACE_SECONDS = 8
MAX_WORKERS = 14


class Step(NamedTuple):
    command: list[str]
    environment: dict[str, str]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="STEP", help=f"{', '.join(SHARES)} (default: all)")
    parser.add_argument("--out", type=Path, default=ROOT / "results" / "gpu-check", help="folder for results")
    parser.add_argument("--seconds", type=float, default=570, help="limit for all steps together")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="use the CPU back end, and the guarded Triton interpreter in the sanitizer's place",
    )
    for tool in ("pytest", "bench"):
        meaning = f"more arguments for {tool}, as in --{tool}-args='...'"
        parser.add_argument(f"--{tool}-args", type=shlex.split, default=[], help=meaning)
    options = parser.parse_args()
    if unknown := set(options.steps) - set(SHARES):
        parser.error(f"expected steps among {', '.join(SHARES)}, got {', '.join(sorted(unknown))}")
    options.steps = [name for name in SHARES if name in options.steps or not options.steps]
    options.out = options.out.resolve()
    return options


def describe_machine() -> list[str]:
    lines = [f"python {sys.version.split()[0]}"]
    for package in ("torch", "triton", "numba"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            lines.append(f"{package} {importlib.metadata.version(package)}")
    return lines + query_gpus("name,driver_version,memory.total")


def query_gpus(fields: str) -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.splitlines()


def pytest_command(options: argparse.Namespace, step: str, backend: str, *selection: str) -> list[str]:
    command = [sys.executable, "-m", "pytest", *TESTS[step], "--backend", backend, "-k", backend, *selection]
    if importlib.util.find_spec("xdist"):
        # Most of the time goes to compiling kernels, on the host.
        command += ["--numprocesses=auto", f"--maxprocesses={MAX_WORKERS}", "--dist=worksteal"]
    return [*command, "-q", "--tb=short", "--durations=10", *options.pytest_args]


def find_sanitizer() -> str | None:
    toolkits = [
        str(Path(os.environ[name], "bin")) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ
    ]
    return shutil.which("compute-sanitizer", path=os.pathsep.join([*os.get_exec_path(), *toolkits]))


def plan(name: str, options: argparse.Namespace) -> Step | str:
    """The step's command, or why it is skipped."""
    device = "cpu" if options.rehearse else "cuda"
    if name == "evaluator" and options.rehearse:
        return "its tests need a GPU"
    if name in TESTS and name != "sanitizer":
        return Step(pytest_command(options, name, device), {})
    if (
        catalog.needs_fp8(name)
        and not options.rehearse
        and set(query_gpus("compute_cap")) & {"8.0", "8.6", "8.7"}
    ):
        return "the GPU has no FP8"
    if name in SUITES:
        bench = ["-m", "ridgeline", "bench", name, "--no-record", "--device", device, *options.bench_args]
        return Step([sys.executable, *bench, "--json", str(options.out / f"{name}.json")], {})
    if options.rehearse:
        return Step(pytest_command(options, name, "interpreter", "-m", "sanitize"), {})
    if not (sanitizer := find_sanitizer()):
        return "compute-sanitizer is not on PATH or in CUDA_HOME"
    # Libraries probe the driver with calls that may fail, so only memory errors count.
    flags = ["--tool=memcheck", "--error-exitcode=1", "--target-processes=all", "--report-api-errors=no"]
    # Without PyTorch's pool each tensor is its own allocation, whose ends the sanitizer can see.
    unpooled = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return Step([sanitizer, *flags, *pytest_command(options, name, device, "-m", "sanitize")], unpooled)


def stop(process: subprocess.Popen) -> None:
    """Interrupt the step first, so that it can report what it has, then end whatever is left of it."""
    for ending in (signal.SIGINT, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, ending)
            process.wait(GRACE_SECONDS)


def run(step: Step, log: Path, seconds: float) -> str:
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | step.environment | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        print("$", shlex.join(step.command), file=output, flush=True)
        process = subprocess.Popen(
            step.command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            return "passed" if process.wait(seconds) == 0 else f"failed with status {process.returncode}"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            stop(process)


def main() -> int:
    options = parse_options()
    deadline = time.monotonic() + options.seconds - GRACE_SECONDS
    options.out.mkdir(parents=True, exist_ok=True)
    failed = False
    with (options.out / "summary.txt").open("w", buffering=1) as summary:

        def report(line: str) -> None:
            print(line, flush=True)
            print(line, file=summary)

        report("; ".join(describe_machine()))
        planned = {name: plan(name, options) for name in options.steps}
        steps = {name: step for name, step in planned.items() if isinstance(step, Step)}
        for name in planned:
            start, log = time.monotonic(), options.out / f"{name}.log"
            for earlier in (log, log.with_suffix(".json")):
                earlier.unlink(missing_ok=True)  # it would pass for this run's
            if name not in steps:
                report(f"{name}: skipped, since {planned[name]}")
                continue
            share = SHARES[name] / sum(SHARES[waiting] for waiting in steps)
            outcome = run(steps.pop(name), log, max((deadline - start) * share, 1))
            report(f"{name}: {outcome} after {time.monotonic() - start:.0f} s")
            if outcome != "passed":
                failed = True
                print(*log.read_text(errors="replace").splitlines()[-20:], sep="\n")
    print(f"Results are in {options.out}")
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
    except OSError as error:
        sys.exit(f"error: {error}")
