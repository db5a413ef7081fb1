"""Prints runs and comparisons. Imported text is never markup, and can't send the terminal commands."""

import io
import sys
from collections.abc import Iterable, Sequence
from itertools import groupby

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from . import display, views

EMPTY = (
    "The index at {} is empty. Fill it with `ridgeline bench`, `ridgeline eval DIR` "
    "or `ridgeline index import FILE`."
)


def _console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # not every locale has µ, or an imported name's letters
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 2000  # a pipe has no edge to wrap at
    return console


def _text(text: object, style: str = "") -> Text:
    return Text(display.printable(str(text)), style)


def _print_line(console: Console, text: str, style: str) -> None:
    if style and console.is_terminal:
        console.print(_text(text, style))
    else:
        print(display.printable(text))


def _print_table(console: Console, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A header that starts with `>` marks a column of figures."""
    titles = [name.removeprefix(">") for name in header]
    cells = [titles, *([display.printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    if sum(widths) + 2 * len(widths[1:]) > console.width or any("\n" in "".join(row) for row in cells):
        return _print_wrapped(console, header, cells[1:])
    # Rich takes most of a millisecond a row, so it gets only the tables that need wrapping.
    for row in cells[0 if any(header) else 1 :]:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        padded = zip(header, row, gaps, strict=True)
        line = "  ".join(gap + cell if name[:1] == ">" else cell + gap for name, cell, gap in padded).rstrip()
        _print_line(console, line, "dim" if row is titles else "")
    return None


def _print_wrapped(console: Console, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False, header_style="dim", show_header=any(header))
    for name in header:
        figures = name.startswith(">")
        title, whole = _text(name.removeprefix(">")), figures or name == "run"
        table.add_column(title, justify="right" if figures else "left", no_wrap=whole, overflow="fold")
    for row in rows:
        table.add_row(*map(_text, row))
    with console.capture() as capture:
        console.print(table)
    console.file.writelines(f"{line.rstrip()}\n" for line in capture.get().splitlines())


def _row(run: views.Run, ratio: float | None) -> list[object]:
    note = display.exclusions(run) or run["evidence"] + ", stale" * run["stale"]
    name, digest = run["implementation"], display.short(run["digest"])
    return [run["rank"] or "–", digest, name, display.result(run), display.times(ratio), note]


def _heading(run: views.Run) -> str:
    return f"{run['operation']} · {run['workload']} · {run['hardware']}"


def print_matches(matches: views.Matches) -> None:
    console = _console()
    header = (">rank", "run", "implementation", ">result", ">of best", "evidence", ">observed")
    for _, group in groupby(matches["runs"], lambda run: run["group"]):
        runs = list(group)
        _print_line(console, _heading(runs[0]) + " · no result" * (runs[0]["metric"] == "none"), "bold")
        dated = zip(runs, display.observed(runs), strict=True)
        _print_table(console, header, ([*_row(run, run["ratioToBest"]), when] for run, when in dated))
        print()
    summary = display.counted(matches["total"], "runs") if matches["total"] else "No run matches"
    if matches["total"] and (matches["pages"] > 1 or matches["page"] > 1):
        summary += f"; page {matches['page']:,} of {matches['pages']:,} (--page N for others)"
    console.print(_text(f"{summary}."))
    if matches["near"]:
        _print_near(console, matches["near"])
    if matches["withSuites"]:
        console.print(_text(f"\n{display.suites_hint(matches['withSuites'])}"))


def _print_near(console: Console, matches: list[views.NearMatch]) -> None:
    console.print(_text("\nNear matches", "bold"))
    for (heading, why), same in groupby(matches, lambda near: (_heading(near["run"]), near["mismatches"])):
        console.print(_text(f"\n{heading}", "bold"), _text("; ".join(why), "yellow"), sep="\n")
        rows = (
            [display.short(near["run"]["digest"]), near["run"]["implementation"], display.near_result(near)]
            for near in same
        )
        _print_table(console, ("run", "implementation", "result"), rows)


def print_details(run: views.Details) -> None:
    console = _console()
    console.print(_text(f"{run['implementation']} · {_heading(run)}", "bold"))
    if run["value"] is not None:
        interval = f" (95%: {display.interval(run['confidence95'])})" if run["confidence95"] else ""
        console.print(_text(f"{display.result(run)} {display.statistic(run)}{interval}", "bold"))
    note = run["manifest"]["run"]["metadata"].get("labels", {}).get("note")
    for line in filter(
        None, (display.standing(run), display.standing_at_source(run), display.score(run["score"]), note)
    ):
        console.print(_text(line))
    for correction in run["corrections"]:
        line = display.correction(correction, run["digest"])
        console.print(_text(f"{line}: {correction['reason']}", "yellow"))

    facts = {
        "digest": run["digest"],
        "id": run["id"],
        "comparison key": run["comparisonKey"] or "unknown until the workload's manifest is imported",
        "status": run["status"],
        "evidence": f"{run['evidence']}: {display.EVIDENCE[run['evidence']]}",
        **{key: run.get(key) for key in ("project", "revision", "source")},
    }
    spec = run["manifest"]["run"]["spec"]
    sections = {
        "Identity": [(key, value) for key, value in facts.items() if value],
        "Correctness": display.flattened(spec.get("correctness", {})),
        "Protocol": display.flattened(run["manifest"]["protocol"]["spec"]),
        "Environment": display.flattened(run["manifest"]["environment"]["spec"]),
        "Artifacts": [(artifact["name"], artifact["uri"]) for artifact in run["artifacts"]],
        "Attestations": [
            (each["at"][:10], f"{each['kind']}: {each['text']}") for each in run["attestations"]
        ],
        "Issues": [(each["state"], f"{each['kind']}: {each['text']}") for each in run["issues"]],
    }
    for title, pairs in sections.items():
        if rows := list(pairs):  # type: ignore[call-overload]
            console.print(_text(f"\n{title}", "bold"))
            _print_table(console, ("", ""), rows)
    if run["cases"]:
        console.print(_text("\nCases", "bold"))
        cases = (
            [
                case["name"],
                display.duration(case["medianNs"]),
                display.interval(case["confidence95"]),
                case["samples"] or "",
                case["status"] or "",
            ]
            for case in run["cases"]
        )
        _print_table(console, ("case", ">median", ">95% interval", ">samples", "status"), cases)


def print_comparison(comparison: views.Comparison) -> None:
    console, runs = _console(), comparison["runs"]
    if obstacle := comparison["obstacle"]:
        console.print(_text(f"Not comparable. {display.obstacle(obstacle)}.", "yellow"))
    else:
        console.print(_text(_heading(runs[0]), "bold"))
    header = (">rank", "run", "implementation", ">result", ">of first", "evidence")
    rows = [_row(run, ratio) for run, ratio in zip(runs, comparison["ratios"], strict=True)]
    skip = 1 if obstacle else 0  # ranks in different groups must not stand side by side
    _print_table(console, header[skip:], (row[skip:] for row in rows))
    if comparison["cases"]:
        columns = [name for run in runs for name in (f">{display.short(run['digest'])}", ">ratio")]
        cases = []
        for case in comparison["cases"]:
            pairs = zip(
                map(display.duration, case["latenciesNs"]), map(display.times, case["ratios"]), strict=True
            )
            first, _, *rest = (cell for pair in pairs for cell in pair)
            cases.append([case["name"], first, *rest])
        console.print()
        _print_table(console, ["case", columns[0], *columns[2:]], cases)
    elif not obstacle:
        console.print(_text("These runs came without per-case times."))
