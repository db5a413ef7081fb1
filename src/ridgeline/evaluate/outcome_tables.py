"""Prints outcomes as tables."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import median

from rich.console import Console
from rich.text import Text

from ..measure.figures import geomean
from ..measure.screen import format_ratio, format_share, format_time, make_table, plain, say
from . import traces
from .job import EvalJob
from .messages import Outcome


def print_problem(console: Console, job: EvalJob, outcomes: Sequence[Outcome], verbose: bool) -> None:
    if not outcomes:
        return
    rule = "SOL-ExecBench's rule alone" if job.options.official else "strict rule"
    say(console, f"{job.solution.name} on {job.definition.name} ({rule})", "bold")
    say(console, f"Hardware: {traces.hardware(outcomes[0])}")
    if outcomes[0].machine.warning and any(outcome.is_timed for outcome in outcomes):
        say(console, f"Warning: {outcomes[0].machine.warning}", "yellow")
    table = make_table("workload", "verdict", "abs error", "latency", "speed-up", "of limit", labels=(0, 1))
    for outcome in outcomes:
        error = f"{outcome.errors.max_absolute_error:.2g}" if outcome.errors else "-"
        if outcome.errors and (outcome.errors.has_nan or outcome.errors.has_inf):
            error = "NaN" if outcome.errors.has_nan else "inf"
        figures = _figures([outcome])
        if outcome.under_limit:
            figures[0] = f"[yellow]{format_time(median(outcome.samples_us))} flagged[/]"
        table.add_row(plain(_label(job, outcome)), _verdict(outcome.status), error, *figures)
    if sum(outcome.is_timed for outcome in outcomes) > 1:
        table.add_row("geometric mean", "", "", *_figures(outcomes), style="bold")
    console.print(table)

    notes: dict[tuple[str, bool], list[str]] = {}
    for outcome in outcomes:
        failed = outcome.status != "PASSED"
        if outcome.log and (verbose or failed or not outcome.is_timed):
            log = outcome.log if verbose else outcome.log.splitlines()[0]
            notes.setdefault((log, failed), []).append(_label(job, outcome))
    for (log, failed), labels in notes.items():
        subject = labels[0] if len(labels) == 1 else f"{len(labels)} workloads"
        say(console, f"{subject}: {log}", "red" if failed else "yellow")
    more = any("\n" in outcome.log for outcome in outcomes if outcome.status != "PASSED") and not verbose
    console.print(
        f"{_passed(outcomes)} of {len(job.workloads)} workloads passed." + " -v shows the logs." * more
    )


def print_summary(
    console: Console, results: Sequence[tuple[str, EvalJob, list[Outcome]]], unread: int
) -> None:
    table = make_table("problem", "verdict", "passed", "latency", "speed-up", "of limit", labels=(0, 1))
    solved = 0
    for name, job, outcomes in results:
        failures = Counter(outcome.status for outcome in outcomes if outcome.status != "PASSED")
        is_solved = _passed(outcomes) == len(job.workloads)
        solved += is_solved
        verdict = _verdict(
            "PASSED" if is_solved else failures.most_common(1)[0][0] if failures else "unfinished"
        )
        table.add_row(plain(name), verdict, f"{_passed(outcomes)}/{len(job.workloads)}", *_figures(outcomes))
    console.print(table)
    passed = sum(_passed(outcomes) for _, _, outcomes in results)
    workloads = sum(len(job.workloads) for _, job, _ in results)
    total = f"{solved} of {len(results) + unread} problems passed ({passed} of {workloads} workloads)"
    say(console, total + (f"; {unread} could not be read." if unread else "."))


def progress_line(name: str, job: EvalJob, outcomes: Sequence[Outcome]) -> str:
    line = f"{name}: {_passed(outcomes)} of {len(job.workloads)} passed"
    for outcome in outcomes:
        if outcome.status != "PASSED":
            return f"{line}; {outcome.status}: {outcome.log.partition('\n')[0]}"
    return line + "; a time is under the hardware's limit" * any(o.under_limit for o in outcomes)


def _figures(outcomes: Sequence[Outcome]) -> list[str]:
    """Latency, speed-up and share of the limit: geometric means over the times that count."""
    timed = [outcome for outcome in outcomes if outcome.is_timed]
    if not timed and any(outcome.interpreted and outcome.status == "PASSED" for outcome in outcomes):
        return ["interpreted", "-", "-"]
    return [
        format_time(geomean(median(outcome.samples_us) for outcome in timed)),
        format_ratio(geomean(map(traces.speedup, timed))),
        format_share(geomean(o.limit_us and o.limit_us / median(o.samples_us) for o in timed)),
    ]


def _label(job: EvalJob, outcome: Outcome) -> str:
    workload = job.workloads[outcome.index]
    return traces.workload_name(workload.axes, workload.uuid)


def _verdict(status: str) -> Text:
    return Text(status, "green" if status == "PASSED" else "red")


def _passed(outcomes: Iterable[Outcome]) -> int:
    return sum(outcome.status == "PASSED" for outcome in outcomes)
