"""Records a problem of `ridgeline eval`: a run for the solution and one for the reference, in one group."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..index import builders, measured, sol
from ..index.bundle import Bundle
from ..index.digests import Json, digest
from ..measure import recording
from . import traces
from .job import EvalJob
from .messages import Outcome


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


def record(job: EvalJob, outcomes: list[Outcome], db: Path | None) -> list[str]:
    """Returns the runs' digests. Outcomes from different hardware are separate runs."""
    digests = []
    for machine in {outcome.machine.hardware: outcome.machine for outcome in outcomes}.values():
        here = [outcome for outcome in outcomes if outcome.machine.hardware == machine.hardware]
        cases = [
            Evaluated(
                job.workloads[outcome.index].model_dump(),
                outcome.status,
                outcome.samples_us if outcome.is_timed else [],
                outcome.reference_samples_us,
                outcome.errors.max_absolute_error if outcome.errors else None,
                outcome.errors.max_relative_error if outcome.errors else None,
                outcome.limit_us,
            )
            for outcome in here
        ]
        digests += record_evaluation(
            job.definition.model_dump(),
            job.solution.model_dump(),
            cases,
            machine=machine.record,
            timer=traces.timer(here[0]),
            config=job.config.model_dump(),
            official=job.options.official,
            interpreted=here[0].interpreted,
            warning=machine.warning,
            db=db,
        )
    return digests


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

    if not cases:
        return []
    bundle, name = Bundle(), definition["name"]
    # Sorted, so that the same workloads in another order fall in the same comparison group.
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
    shared = recording.add_group(bundle, "eval", suite, machine, notes, **counts)

    def add(code: Json, timed: list[measured.CaseOutcome], spec: Json, labels: Json, scores: Json) -> str:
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
            replace(outcome, status="passed", samples_ns=recording.nanoseconds(samples))
            for outcome, samples in zip(outcomes, references, strict=True)
        ]
        digests.append(add(code, timed, {}, recording.busy_note(warning), {}))
    for outcome, case in zip(outcomes, cases, strict=True):
        if outcome.status == "passed" and not interpreted:
            outcome.samples_ns = recording.nanoseconds(case.samples_us)
    labels = (
        {"note": "Checked in Triton's interpreter, so not timed."}
        if interpreted
        else recording.busy_note(warning)
    )
    verdict = {"correctness": {"comparator": comparator, **_largest_errors(cases)}}
    digests.insert(0, add(solution, outcomes, verdict, labels, recording.figures(outcomes, references)))
    recording.save(bundle, db)
    return digests


def _largest_errors(cases: Sequence[Evaluated]) -> Json:
    """JSON has no infinity or NaN, so a kind of error that reaches either is left out."""
    kinds = {
        "maximumAbsoluteError": [case.max_absolute_error for case in cases],
        "maximumRelativeError": [case.max_relative_error for case in cases],
    }
    known = {kind: [error for error in errors if error is not None] for kind, errors in kinds.items()}
    return {kind: max(errors) for kind, errors in known.items() if errors and all(map(math.isfinite, errors))}


def _outcome(definition: Json, case: Evaluated) -> measured.CaseOutcome:

    workload = case.workload
    # An edited workload is another case, even under the same uuid.
    content = json.dumps([workload.get(key) for key in ("axes", "inputs", "tolerance")], sort_keys=True)
    return measured.CaseOutcome(
        id=f"{workload['uuid'][:180]} {digest(content)[7:19]}",
        name=traces.workload_name(workload["axes"], workload["uuid"]),
        axes=sol.axis_values(workload["axes"], sol.tokens(definition["axes"])),
        status=sol.STATUSES[case.status],
        limit_ns=None if case.limit_us is None else round(case.limit_us * 1000),
    )


def _add_solution(bundle: Bundle, solution: Json, definition: Json, operation: str, machine: Json) -> str:

    build = solution["spec"]
    sources = {source["path"]: source["content"].splitlines() for source in solution["sources"]}
    content = digest([sources, json.dumps(build, sort_keys=True)])
    return builders.add_implementation(
        bundle,
        solution["name"],
        operation,
        {"language": sol.token(build["languages"][0]), "symbol": solution["name"][:200]},
        architectures=[machine["hardware"]["architecture"]],
        dtypes=[argument["dtype"] for argument in definition["inputs"].values()],
        projectRevision={"version": content[7:19]},
        source={"contentDigest": content},
    )
