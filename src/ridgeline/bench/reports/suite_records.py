"""Records a suite of `ridgeline bench`: a run for our op and one for each peer, all in one group."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from ...index import builders, measured, sol
from ...index.bundle import Bundle
from ...index.digests import Json, digest
from ...measure import recording
from ...measure.figures import Timing
from ...measure.gpu_timer import BY_EVENTS
from ...measure.hardware import dtype_name
from ..contract import Case, Suite
from ..results import BenchRun, CaseResult, summarize

_STATUSES = {
    "ok": "passed",
    "wrong": "incorrect_numerical",
    "error": "runtime_error",
    "unsupported": "incomplete_evidence",
}
_CORRECTNESS = {
    "comparator": "ridgeline_bench",
    "description": "Every case is checked against a higher-precision oracle: Ridgeline row by row, within "
    "twice plain PyTorch's error plus one ulp, and its peers more loosely.",
}
_PACKAGE = Path(__file__).parents[2]


def record(
    run: BenchRun, suite: Suite, cases: Sequence[Case], machine: Json, db: Path | None
) -> dict[str, str]:
    """Record as many of `cases` as the run has finished. Returns each contender's digest, ours first."""
    results = run.by_suite().get(suite.name, [])
    cases = cases[: len(results)]
    if not cases:
        return {}
    bundle = Bundle()
    operation = _add_operation(bundle, suite)
    selection = {tuple(map(id, suite.full)): "full", tuple(map(id, suite.default)): "spread"}
    labels = {"selection": selection.get(tuple(map(id, cases)), "custom")}
    about = sol.metadata(f"ridgeline {suite.name}", description=suite.note, labels=labels)
    outcomes = _outcomes(cases, results)
    workload = measured.add_suite(bundle, about, operation, outcomes, _CORRECTNESS)
    timer = run.environment["timer"]
    clock = {"timer": "cuda_events"} if timer.startswith(BY_EVENTS) else {}
    shared = recording.add_group(bundle, "bench", workload, machine, timer, **clock)
    baselines = [_fastest(result.peers.values()) for result in results]
    labels = {"baseline": "fastest peer"} | recording.busy_note(run.environment.get("warning"))

    digests = {}
    # The index logs each run that beats all earlier ones. With the fastest peer first, no other peer does.
    ratios = summarize(results).peer_ratios
    peers = dict.fromkeys(peer for result in results for peer in result.peers)
    for name in [*sorted(peers, key=lambda peer: ratios.get(peer, (math.inf,))), "ridgeline"]:
        timings = [
            {**result.peers, "ridgeline": result.ours}.get(name, Timing("unsupported")) for result in results
        ]
        if name != "ridgeline" and all(timing.status == "unsupported" for timing in timings):
            continue
        for outcome, timing in zip(outcomes, timings, strict=True):
            outcome.status = _STATUSES[timing.status]
            outcome.samples_ns = recording.nanoseconds(timing.samples_us)
        spec = shared | {
            "implementationDigest": _add_implementation(bundle, name, operation, cases, machine),
            "correctness": {"comparator": _CORRECTNESS["comparator"]},
        }
        about = sol.metadata(f"{name} · {suite.name}", labels=labels)
        digests[name] = measured.add_run(
            bundle, about, spec, outcomes, recording.figures(outcomes, baselines)
        )
    recording.save(bundle, db)
    return {"ridgeline": digests["ridgeline"]} | digests


def _fastest(timings: Iterable[Timing]) -> list[float]:
    timed = [timing for timing in timings if timing.status == "ok"]
    return min(timed, key=lambda timing: timing.median_us).samples_us if timed else []


def _add_operation(bundle: Bundle, suite: Suite) -> str:
    definition: Json = {"name": suite.function, "op_type": suite.name, "axes": {}}
    for key, side in zip(("inputs", "outputs"), suite.signature.split("->"), strict=True):
        definition[key] = {}
        for name, axes, dtype in re.findall(r"(\w+)\[(.*?)\](?::(\w+))?", side):
            definition[key][name] = {"shape": axes.split(","), "dtype": dtype or "float"}
            definition["axes"] |= {axis: {"type": "var"} for axis in axes.split(",")}
    return sol.add_operation(bundle, definition, expression=f"ridgeline.reference.{suite.function}")


def _outcomes(cases: Sequence[Case], results: Sequence[CaseResult]) -> list[measured.CaseOutcome]:
    outcomes, seen = [], Counter[str]()
    for case, result in zip(cases, results, strict=True):
        seen[case.name] += 1
        name = case.name + f" #{seen[case.name]}" * (seen[case.name] > 1)
        # Cases with equal axes may differ in their requests' lengths, their dtype or their scalars.
        # Unset options are left out, so that a new one doesn't move the old cases to another group.
        given = sorted(item for item in case.parameters.items() if item[1] is not None)
        fingerprint = digest(repr(given))[7:19]
        limit = round(result.limit_us * 1000)
        outcomes.append(
            measured.CaseOutcome(f"{name} {fingerprint}", name, case.axes, "passed", limit_ns=limit)
        )
    return outcomes


def _add_implementation(
    bundle: Bundle, name: str, operation: str, cases: Sequence[Case], machine: Json
) -> str:
    ours = name == "ridgeline"
    project = "ridgeline" if ours else "flashinfer-python" if name.startswith("flashinfer") else "torch"
    content = _source_digest(["ops", "backends"] if ours else ["bench"])
    version = "unreleased"
    with suppress(metadata.PackageNotFoundError):
        version = metadata.version(project)
    title = {"ridgeline": "Ridgeline", "torch": "PyTorch", "flashinfer-python": "FlashInfer"}[project]
    slug = bundle.new("SoftwareProject", sol.metadata(title), {"name": title, "kind": "library"})
    language = "python" if not ours else "numba" if recording.is_cpu(machine) else "triton"
    return builders.add_implementation(
        bundle,
        name,
        operation,
        {"language": language, "symbol": name, "interface": "pytorch"},
        architectures=[machine["hardware"]["architecture"]],
        dtypes=[dtype_name(case.dtype) for case in cases],
        project=slug,
        projectRevision={"version": f"{version} ({content[7:15]})" if ours else version},
        source={"contentDigest": content},
        licensing={"declared": "Apache-2.0"} if ours else {},
    )


def _source_digest(folders: list[str]) -> str:
    """A digest of these folders of the package. Unlike its version, it changes with every edit."""
    files = (
        path
        for folder in folders
        for path in (_PACKAGE / folder).rglob("*")
        if path.suffix in (".py", ".json")
    )
    return digest(
        {
            path.relative_to(_PACKAGE).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
            for path in files
        }
    )
