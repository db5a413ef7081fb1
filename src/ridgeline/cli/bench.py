"""`ridgeline bench`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .errors import in_one_line
from .options import Db, Device, NoRecord, Suites


def _globs(help: str) -> Any:
    return typer.Option(metavar="GLOB", help=f"{help} May be repeated.")


def bench(
    suites: Suites = None,
    full: Annotated[bool, typer.Option("--full", help="Run every official case, not a spread.")] = False,
    wide: Annotated[bool, typer.Option("--wide", help="Run shapes of other models; adds to --full.")] = False,
    case: Annotated[list[str] | None, _globs("Run only the cases with these names.")] = None,
    peer: Annotated[list[str] | None, _globs("Time only these peers.")] = None,
    skip_peer: Annotated[list[str] | None, _globs("Leave these peers out.")] = None,
    device: Device = None,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, metavar="FILE", help="Save everything, after each case.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(file_okay=False, metavar="DIR", help="Draw plots into this folder.")
    ] = None,
    load: Annotated[
        Path | None, typer.Option(dir_okay=False, metavar="FILE", help="Show a saved run; measure nothing.")
    ] = None,
    no_record: NoRecord = False,
    db: Db = None,
) -> None:
    """Check the ops and time them beside their peers.

    Exits with 1 if a case fails.
    """
    with in_one_line():
        from ..bench.reports import run_tables
        from ..bench.results import BenchRun
        from ..measure import screen

        console = screen.make_console()
        if plot is not None:
            plot.mkdir(parents=True, exist_ok=True)  # an unwritable path should fail now, not minutes later
        if load is None:
            from ..bench.benchmark import Benchmark
            from ..bench.suites import SUITES, select_cases
            from ..measure import recording
            from ..measure.hardware import select_device

            chosen = select_device(device)
            selection = select_cases(suites or [], full, wide, case or [], chosen)
            benchmark = Benchmark(SUITES, selection, chosen, peer or [], skip_peer or [])
            if not no_record:
                recording.check(db, json)
            run = benchmark.measure(console, json and json.resolve(), not no_record, db)
        elif any([suites, full, wide, case, peer, skip_peer, device, json]):
            raise ValueError("--load shows a saved run, and combines only with --plot")
        else:
            run = BenchRun.load(load)
            run_tables.print_environment(console, run)
            for suite in run.by_suite():
                run_tables.print_suite(console, run, suite)
        run_tables.print_ending(console, run)
        if plot is not None:
            from ..bench.reports.plot import draw

            screen.say(console, f"Wrote {' and '.join(map(str, draw(run, plot)))}")
    if not all(result.passed for result in run.cases):
        raise typer.Exit(1)
