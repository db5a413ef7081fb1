"""`ridgeline solution`."""

from pathlib import Path
from typing import Annotated

import typer

from ..bench import catalog
from .errors import in_one_line

EXPORTABLE = ", ".join(catalog.exportable())


def solution(
    suite: Annotated[str, typer.Argument(metavar="SUITE", help=f"One of {EXPORTABLE}.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            dir_okay=False,
            metavar="FILE",
            help="Default: DIR/solution.json with --problem, else stdout.",
        ),
    ] = None,
    problem: Annotated[
        Path | None,
        typer.Option(file_okay=False, metavar="DIR", help="Also write the suite as a problem folder."),
    ] = None,
    small: Annotated[
        bool, typer.Option("--small", help="Give the problem shapes that a CPU can check in seconds.")
    ] = False,
) -> None:
    """Write one of our kernels as a SOL-ExecBench solution.

    It needs only PyTorch and Triton.
    """
    with in_one_line():
        from ..bench.export import sol_files

        if suite not in catalog.exportable():
            raise ValueError(f"no suite {suite!r}; choose from {EXPORTABLE}")
        if small and problem is None:
            raise ValueError("--small needs --problem DIR")
        target = output or (problem and problem / "solution.json")
        if not target:
            typer.echo(sol_files.solution(suite), nl=False)
            return
        files = {target: sol_files.solution(suite)}
        if problem:
            from ..bench.suites import SUITES

            files |= {problem / name: text for name, text in sol_files.problem(SUITES[suite], small).items()}
        # Only the file that was named may replace someone else's.
        for path in files:
            if path != output and path.exists() and b"ridgeline" not in path.read_bytes()[:400].lower():
                raise ValueError(f"{path} exists and is not Ridgeline's; choose another --problem folder")
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    typer.echo(f"Wrote {', '.join(map(str, files))}", err=True)
