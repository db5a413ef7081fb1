"""`ridgeline eval`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from .errors import in_one_line
from .options import Db, Device, NoRecord


def _file(help: str) -> Any:
    return typer.Option(exists=True, dir_okay=False, metavar="FILE", help=help)


def _amount(metavar: str, help: str) -> Any:
    def check(value: float | None) -> float | None:
        if value is not None and not 0 < value < math.inf:
            raise typer.BadParameter(f"expected a positive number, got {value:g}")
        return value

    return typer.Option(metavar=metavar, callback=check, help=help)


def evaluate(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="DIR", exists=True, file_okay=False, help="A problem, or a folder of problems."
        ),
    ] = None,
    solution: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A solution.json, or a .py with a run function. For a folder of problems, its name in each.",
        ),
    ] = None,
    definition: Annotated[Path | None, _file("Instead of DIR/definition.json.")] = None,
    workload: Annotated[Path | None, _file("Instead of DIR/workload.jsonl.")] = None,
    config: Annotated[Path | None, _file("Instead of DIR/config.json.")] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", dir_okay=False, metavar="FILE", help="Write the traces here."),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the traces, not the table.")] = False,
    official: Annotated[
        bool, typer.Option("--official", help="Apply SOL-ExecBench's rule alone, to predict its verdict.")
    ] = False,
    device: Device = None,
    timeout: Annotated[float, _amount("SECONDS", "For the solution on each workload.")] = 600,
    compile_timeout: Annotated[float, _amount("SECONDS", "For building C++ and CUDA sources.")] = 120,
    memory_limit: Annotated[
        float | None, _amount("GIB", "On the solution's resident memory (default: 80% of all memory).")
    ] = None,
    lock_clocks: Annotated[
        bool, typer.Option("--lock-clocks", help="Fail unless SOL_EXECBENCH_CLOCKS_LOCKED=1.")
    ] = False,
    keep_staging: Annotated[
        bool, typer.Option("--keep-staging", help="Keep the sources and the build.")
    ] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the problems over this Ray cluster.")
    ] = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Don't resume an interrupted run over a folder of problems.")
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Show whole logs.")] = False,
    db: Db = None,
    no_record: NoRecord = False,
) -> None:
    """Check and time a solution to a SOL-ExecBench problem.

    Exits with 1 unless every workload passes. Problems and solutions are code, and run with your rights:
    this is not a sandbox.
    """
    with in_one_line(exit_code=1):
        from ..evaluate.spawner import Spawner

        if ray is None:
            Spawner.shared()  # imports PyTorch while this process reads the files
        from ..evaluate.batch import Batch, Reporting, is_dataset
        from ..evaluate.job import Options, Overrides
        from ..measure import recording
        from ..measure.screen import make_console

        given = Overrides(definition, workload, solution, config)
        if solution and not solution.is_file() and not (folder and is_dataset(folder, given)):
            raise typer.BadParameter(f"there is no file {solution}", param_hint="--solution")
        options = Options(device, official, timeout, compile_timeout, memory_limit, lock_clocks, keep_staging)
        reporting = Reporting(make_console(stderr=True), output, json, verbose, not no_record, db)
        batch = Batch(folder, given, options, reporting)
        if not no_record:
            recording.check(db, output)
        passed = batch.run(ray, restart)
    raise typer.Exit(0 if passed else 1)
