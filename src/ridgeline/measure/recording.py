"""What `bench` and `eval` share in recording a run in the index.

The index's modules are imported only when recording, so that `--no-record` needs none of their libraries.
Records hold no logs, failure messages, paths or environment variables: those carry user and host names.
"""

import platform
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import TYPE_CHECKING, Any

from .figures import sol_score

if TYPE_CHECKING:
    import torch

    from ..index.bundle import Bundle
    from ..index.measured import CaseOutcome

Json = dict[str, Any]

# Not the package's version: a regression gate compares runs across releases. Raise it when timing changes.
PROTOCOL_VERSION = "1"


def check(db: Path | None, output: Path | None) -> None:
    """Fail before measuring if the run couldn't be recorded, or if writing `output` would ruin the index."""
    try:
        from ..index import ingest, measured, store  # noqa: F401

        with store.writing(db) as connection:
            connection.execute("DELETE FROM notes WHERE 0")  # a read-only file refuses only a real write
    except ImportError as error:
        raise ValueError(f"recording needs {error.name}; pip install it, or pass --no-record") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"{error}; choose another index with --db, or pass --no-record") from None
    if output and output.exists() and output.samefile(store.location(db)):
        raise ValueError(f"{output} is the index; choose another file for the output")


def machine(device: "torch.device") -> Json:
    """Everything about this machine that makes its times a group of their own, and nothing that names it."""
    import torch

    from .hardware import cpu_name, library_versions

    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware: Json = {
            "product": gpu.name,
            "architecture": f"sm_{gpu.major}{gpu.minor}",
            "formFactor": f"{gpu.multi_processor_count} SMs",  # tells a partition from the whole GPU
        }
    else:
        hardware = {
            "product": cpu_name(),
            "architecture": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}",
            "formFactor": "cpu",
            "count": torch.get_num_threads(),
        }
    versions = library_versions(device, "torch", "cuda", "triton" if device.type == "cuda" else "numba")
    return {"hardware": hardware, "system": platform.system(), "versions": versions}


def nanoseconds(samples_us: Sequence[float]) -> list[int]:
    return [max(round(sample * 1000), 1) for sample in samples_us]


def figures(cases: Sequence["CaseOutcome"], baselines_us: Sequence[Sequence[float]]) -> Json:
    """The leaderboard's figures, over the cases that both the contender and the baseline were timed on."""
    timed = [
        (median(case.samples_ns), median(nanoseconds(baseline)), case.limit_ns)
        for case, baseline in zip(cases, baselines_us, strict=True)
        if case.samples_ns and baseline
    ]
    if not timed:
        return {}
    scores = [sol_score(ours, baseline, limit) for ours, baseline, limit in timed if limit is not None]
    return {
        "sol_score": fmean(scores) if len(scores) == len(timed) else None,
        "avg_speedup": geometric_mean(baseline / ours for ours, baseline, _ in timed),
        "fast_1_count": sum(ours < baseline for ours, baseline, _ in timed),
        "fast_1_total": len(timed),
    }


def is_cpu(machine: Json) -> bool:
    return bool(machine["hardware"]["formFactor"] == "cpu")


def add_group(
    bundle: "Bundle", command: str, suite: str, machine: Json, notes: str, **measurement: Any
) -> Json:
    """Adds the protocol and the machine. Returns the digests that all runs ranked together have in common."""
    from ..index import builders, measured

    protocol = builders.add_protocol(
        bundle,
        harness={"name": f"ridgeline {command}", "version": PROTOCOL_VERSION},
        measurement={
            "timer": "wall_clock" if is_cpu(machine) else "cupti",
            "primaryStatistic": measured.STATISTIC,
            "compileIncluded": False,
            **measurement,
        },
        family=f"ridgeline_{command}",
        notes=notes,
    )
    environment = builders.add_environment(
        bundle, machine["hardware"], machine["versions"], machine["system"]
    )
    return {"workloadDigest": suite, "protocolDigest": protocol, "environmentDigest": environment}


def busy_note(warning: str | None) -> Json:
    """A run's labels, if the machine was under load."""
    return {"note": f"At its start: {warning}."} if warning else {}


def save(bundle: "Bundle", db: Path | None) -> None:
    from ..index import ingest, store

    with store.writing(db) as connection:
        ingest.ingest(connection, bundle, measured_here=True)
