"""Turns what the harness measured into index records.

The index's modules are imported only when recording, so that `--no-record` needs none of their libraries.
Records hold no logs, failure messages, paths or environment variables: those carry user and host names.
"""

import json
import math
import platform
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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


@dataclass
class Evaluated:
    """One workload of `ridgeline eval`."""

    workload: Json  # as in its trace
    status: str  # the trace's
    samples_us: list[float] = field(default_factory=list)
    reference_samples_us: list[float] = field(default_factory=list)
    max_absolute_error: float | None = None
    max_relative_error: float | None = None
    limit_us: float | None = None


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
    """What the runs that may be ranked together share: the `suite`'s digest, the protocol and the machine."""
    from ..index import measured, sol

    protocol = {
        "harness": {"name": f"ridgeline {command}", "version": PROTOCOL_VERSION},
        "measurement": {
            "timer": "wall_clock" if is_cpu(machine) else "cupti",
            "primaryStatistic": measured.STATISTIC,
            "compileIncluded": False,
            **measurement,
        },
        "comparability": {"family": f"ridgeline_{command}", "notes": notes[:1000]},
    }
    return {
        "workloadDigest": suite,
        "protocolDigest": bundle.new("BenchmarkProtocol", sol.metadata(f"ridgeline {command}"), protocol),
        "environmentDigest": measured.add_environment(bundle, machine),
    }


def implementation(operation: str, machine: Json, dtypes: Iterable[str], content: str, version: str) -> Json:
    """An implementation's spec, less its `callable`. `content` is the digest of its sources."""
    from ..index import sol

    return {
        "projectRevision": {"version": version},
        "operation": {"specDigest": operation},
        "support": {
            "hardwareArchitectures": [sol.token(machine["hardware"]["architecture"])],
            "dtypes": [sol.dtype(dtype) for dtype in dtypes],
        },
        "source": {"contentDigest": content},
        "licensing": {},
    }


def busy_note(warning: str | None) -> Json:
    """A run's labels, if the machine was under load."""
    return {"note": f"At its start: {warning}."} if warning else {}


def workload_name(axes: Mapping[str, int], uuid: str) -> str:
    return " ".join(f"{axis}={size}" for axis, size in axes.items()) or uuid


def save(bundle: "Bundle", db: Path | None) -> None:
    from ..index import ingest, store

    with store.writing(db) as connection:
        ingest.ingest(connection, bundle, measured_here=True)


def record_evaluation(
    definition: Json,
    solution: Json,
    cases: Sequence[Evaluated],
    *,
    machine: Json,
    timer: str,
    config: Json,
    official: bool = False,
    interpreted: bool = False,
    warning: str | None = None,
    db: Path | None = None,
) -> list[str]:
    """Record a solution's run over these workloads, then the reference's if it was timed. Returns digests."""
    from ..index import measured, sol
    from ..index.bundle import Bundle

    if not cases:
        return []
    bundle, name = Bundle(), definition["name"]
    # The order of a file's lines, or of a cluster's answers, makes no other suite.
    pairs = sorted(((_outcome(definition, case), case) for case in cases), key=lambda pair: pair[0].id)
    pairs.sort(key=lambda pair: sorted(pair[0].axes.items()))
    outcomes, cases = [outcome for outcome, _ in pairs], [case for _, case in pairs]

    operation = sol.add_operation(bundle, definition)
    comparator = "sol_execbench_eval" if official else "ridgeline_eval"
    description = "Each workload's own tolerance" + (", and checks for errors that it hides" * (not official))
    correctness = {"comparator": comparator, "description": f"{description}. Every workload must pass."}
    notes = f"{timer}. Seed {config['seed']}" + "; clocks locked" * bool(config["lock_clocks"]) + "."
    counts = {"warmupIterations": config["warmup_runs"], "measuredIterations": config["iterations"]}
    suite = measured.add_suite(bundle, sol.metadata(name), operation, outcomes, correctness)
    shared = add_group(bundle, "eval", suite, machine, notes, **counts)

    def add(code: Json, timed: list["CaseOutcome"], spec: Json, labels: Json, scores: Json) -> str:
        revision = _add_solution(bundle, code, definition, operation, machine)
        about = sol.metadata(f"{code['name']} · {name}", labels=labels)
        return measured.add_run(
            bundle, about, shared | spec | {"implementationDigest": revision}, timed, scores
        )

    digests, references = [], [case.reference_samples_us for case in cases]
    if all(references):  # first, so that the solution is the newest run
        sources = [{"path": "reference.py", "content": definition["reference"]}]
        code = {"name": "reference", "sources": sources, "spec": {"languages": ["pytorch"]}}
        timed = [
            replace(outcome, status="passed", samples_ns=nanoseconds(samples))
            for outcome, samples in zip(outcomes, references, strict=True)
        ]
        digests.append(add(code, timed, {}, busy_note(warning), {}))
    for outcome, case in zip(outcomes, cases, strict=True):
        if outcome.status == "passed" and not interpreted:
            outcome.samples_ns = nanoseconds(case.samples_us)
    labels = {"note": "Checked in Triton's interpreter, so not timed."} if interpreted else busy_note(warning)
    verdict = {"correctness": {"comparator": comparator, **_largest_errors(cases)}}
    digests.insert(0, add(solution, outcomes, verdict, labels, figures(outcomes, references)))
    save(bundle, db)
    return digests


def _largest_errors(cases: Sequence[Evaluated]) -> Json:
    """JSON has no infinity or NaN, so a kind of error that reaches either is left out."""
    kinds = {
        "maximumAbsoluteError": [case.max_absolute_error for case in cases],
        "maximumRelativeError": [case.max_relative_error for case in cases],
    }
    known = {kind: [error for error in errors if error is not None] for kind, errors in kinds.items()}
    return {kind: max(errors) for kind, errors in known.items() if errors and all(map(math.isfinite, errors))}


def _outcome(definition: Json, case: Evaluated) -> "CaseOutcome":
    from ..index import measured, sol
    from ..index.digests import digest

    workload = case.workload
    # An edited workload is another case, even under the same uuid.
    content = json.dumps([workload.get(key) for key in ("axes", "inputs", "tolerance")], sort_keys=True)
    return measured.CaseOutcome(
        id=f"{workload['uuid'][:180]} {digest(content)[7:19]}",
        name=workload_name(workload["axes"], workload["uuid"]),
        axes=sol.axis_values(workload["axes"], sol.tokens(definition["axes"])),
        status=sol.STATUSES[case.status],
        limit_ns=None if case.limit_us is None else round(case.limit_us * 1000),
    )


def _add_solution(bundle: "Bundle", solution: Json, definition: Json, operation: str, machine: Json) -> str:
    from ..index import sol
    from ..index.digests import digest

    build = solution["spec"]
    sources = {source["path"]: source["content"].splitlines() for source in solution["sources"]}
    content = digest([sources, json.dumps(build, sort_keys=True)])
    dtypes = (argument["dtype"] for argument in definition["inputs"].values())
    spec = implementation(operation, machine, dtypes, content, version=content[7:19])
    spec["callable"] = {"language": sol.token(build["languages"][0]), "symbol": solution["name"][:200]}
    return bundle.new("ImplementationRevision", sol.metadata(solution["name"]), spec)
