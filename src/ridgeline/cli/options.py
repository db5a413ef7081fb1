"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from ..bench import catalog

Db = Annotated[
    Path | None,
    typer.Option(
        "--db",
        metavar="PATH",
        envvar="RIDGELINE_DB",
        help="The index's file (default: index.db in your data folder).",
    ),
]
NoRecord = Annotated[bool, typer.Option("--no-record", help="Keep this run out of the index.")]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="cpu, cuda or cuda:N (default: the GPU, if any).")
]
Suites = Annotated[
    list[str] | None,
    typer.Argument(metavar="SUITE", help=f"{', '.join(catalog.names())} (default: all)."),
]
