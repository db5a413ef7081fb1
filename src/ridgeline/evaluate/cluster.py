"""Spreads jobs over a Ray cluster. Each task is the same session that runs locally."""

import logging
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from datetime import UTC, datetime
from typing import Any

from . import session
from .job import EvalJob
from .messages import Machine, Outcome

RETRIES = 2  # of a task whose Ray worker died; a solution's crash is an outcome, and is never retried
CONNECT_S = 10
UNKNOWN = Machine("cpu", "unknown", {}, {})


def evaluate(address: str, pending: Sequence[tuple[EvalJob, list[int]]]) -> Iterator[tuple[EvalJob, Outcome]]:
    """Yields each job's outcomes when it ends."""
    if pending:
        with redirect_stdout(sys.stderr):  # Ray prints its notices, and stdout is for traces
            yield from _spread(address, pending)


def _spread(address: str, pending: Sequence[tuple[EvalJob, list[int]]]) -> Iterator[tuple[EvalJob, Outcome]]:
    ray = _connect(address)
    tasks = {}
    try:
        task = ray.remote(_evaluate).options(
            max_retries=RETRIES, **_resources(ray, pending[0][0].options.device)
        )
        tasks = {task.remote(job, indices): (job, indices) for job, indices in pending}
        while tasks:
            (finished,), _ = ray.wait(list(tasks))
            job, indices = tasks.pop(finished)
            try:
                outcomes = ray.get(finished)
            except ray.exceptions.RayError as error:
                now = datetime.now(UTC).isoformat()
                log = f"the Ray task failed: {_first_line(getattr(error, 'cause', error))}"
                outcomes = [Outcome(index, "RUNTIME_ERROR", UNKNOWN, now, log) for index in indices]
            yield from ((job, outcome) for outcome in outcomes)
    finally:
        for unfinished in tasks:
            ray.cancel(unfinished, force=True)
        ray.shutdown()


def _evaluate(job: EvalJob, indices: list[int]) -> list[Outcome]:
    return list(session.evaluate(job, indices))


def _connect(address: str) -> Any:
    # Ray would start a cluster of its own, and a new one asks the clouds' metadata servers where it is.
    if "local" in (address, address == "auto" and os.environ.get("RAY_ADDRESS")):
        raise ValueError(
            "--ray joins a running cluster: start one with `ray start --head`, and pass its address"
        )
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        if sys.version_info >= (3, 15):
            raise ValueError(
                "--ray needs Ray, which has no build for Python 3.15 yet: use Python 3.14"
            ) from None
        raise ValueError("--ray needs Ray: install Ridgeline's `ray` extra, or `pip install ray`") from None
    try:
        host, _, port = address.rpartition("://")[2].rpartition(":")
        if port.isdecimal():  # Ray itself would retry for minutes
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_S).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, OverflowError, RuntimeError, ValueError) as error:
        raise ValueError(f"no Ray cluster at {address}: {_first_line(error)}") from None
    return ray


def _first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]


def _resources(ray: Any, device: str | None) -> dict[str, int]:
    """A GPU for each job, or the smallest node's cores: jobs that share cores spoil each other's times."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if device not in (None, "cpu", "cuda"):
        raise ValueError(f"--ray chooses each job's GPU, so --device must be cpu or cuda, not {device}")
    if device != "cpu" and any(node.get("GPU") for node in nodes):
        return {"num_gpus": 1}
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    if device == "cuda" or not cores:
        raise ValueError(f"the Ray cluster has no {'GPU' if device == 'cuda' else 'CPU'}")
    return {"num_cpus": min(cores)}
