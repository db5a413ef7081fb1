"""Prints a run as tables."""

from collections import Counter

from rich.console import Console
from rich.text import Text

from ...measure.screen import format_rate, format_ratio, format_share, format_time, make_table, plain, say
from ..results import BenchRun, CaseResult, summarize


def print_environment(console: Console, run: BenchRun) -> None:
    for key in ("hardware", "timer", "versions", "warning"):
        if key in run.environment:
            console.print(Text.assemble((f"{key.capitalize()}: ", "bold"), plain(run.environment[key])))


def print_ending(console: Console, run: BenchRun) -> None:
    if run.limits.bytes_per_s:
        rates = [f"{name} {format_rate(rate, 'FLOP/s')}" for name, rate in run.limits.flops_per_s.items()]
        rates.append(f"copy {format_rate(run.limits.bytes_per_s, 'B/s')}")
        console.print(Text.assemble(("\nMeasured limits: ", "bold"), plain(", ".join(rates))))
    if not run.complete:
        say(console, "This run was stopped before its end.")


def print_suite(console: Console, run: BenchRun, suite: str) -> None:
    cases = run.by_suite()[suite]
    summary = summarize(cases)
    on_gpu = run.environment["device"] == "cuda"
    headers = ("ours", "fastest peer", "its time", "ratio", "rate", "of limit", *["host"] * on_gpu)
    table = make_table(suite, *headers, labels=(0, 2))
    for case in cases:
        table.add_row(plain(case.name), *_cells(case, on_gpu))
    latency, ratio = format_time(summary.latency_us), format_ratio(summary.ratio)
    share = format_share(summary.share_of_limit)
    table.add_row("geometric mean", latency, "", "", ratio, "", share, style="bold")
    console.print()
    console.print(table)

    score = "-" if summary.score is None else f"{summary.score:.3f}"
    lines = [f"SOL score {score}; {summary.passed} of {summary.cases} cases passed."]
    if summary.peer_ratios:
        ratios = (f"{name} {ratio:.2f}× ({count})" for name, (ratio, count) in summary.peer_ratios.items())
        lines.append(f"Against each peer (cases): {', '.join(ratios)}.")
    lines += _peer_notes(cases)
    if run.notes.get(suite):
        lines.append(run.notes[suite])
    for line in lines:
        console.print(plain(line))
    for case in cases:
        if not case.passed:
            say(console, f"FAILED {case.name}: {case.ours.reason}", "red")


def _cells(case: CaseResult, on_gpu: bool) -> list[str | Text]:
    if not case.passed:
        return [f"[red]{case.ours.status}[/]"]
    seconds = case.ours.median_us / 1e6
    work, unit = (case.flops, "FLOP/s") if case.compute_us >= case.memory_us else (case.bytes, "B/s")
    peer = case.fastest_peer
    return [
        format_time(case.ours.median_us),
        plain(peer or "-"),
        format_time(case.peers[peer].median_us if peer else None),
        format_ratio(case.ratio),
        format_rate(work / seconds, unit),
        format_share(case.share_of_limit),
        *[format_time(case.ours.host_us)] * on_gpu,
    ]


def _peer_notes(cases: list[CaseResult]) -> list[str]:
    """A line for each contender that went untimed or, on a GPU, ran without a graph."""
    counts: Counter[tuple[str, str]] = Counter()
    reasons: dict[tuple[str, str], str | None] = {}
    for case in cases:
        for name, timing in {"ours": case.ours, **case.peers}.items():
            if timing.status == "ok" and timing.mode == "eager" and timing.host_us is not None:
                key = name, "timed without a CUDA graph"
            elif timing.status != "ok" and timing is not case.ours:
                key = name, timing.status
            else:
                continue
            counts[key] += 1
            reasons.setdefault(key, timing.reason)
    return [
        f"{name}: {what} on {count} of {len(cases)}" + (f" ({why})" if (why := reasons[name, what]) else "")
        for (name, what), count in counts.items()
    ]
