"""`ridgeline index`."""

import gc
import json
import math
import sys
from collections.abc import Iterable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from .errors import in_one_line
from .options import Db

app = typer.Typer(no_args_is_help=True, help="Keep, search, compare and serve benchmark runs.")

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
RunName = Annotated[str, typer.Argument(metavar="RUN", help="A run's digest, or the start of it.")]
RunToChange = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's digest, or at least the 12 digits that lists print.")
]
Reason = Annotated[str, typer.Option(help="Why; shown with the run from now on.")]
Actor = Annotated[str | None, typer.Option(help="Who, for the audit trail (default: the index's owner).")]


class Sort(StrEnum):
    NAME = "name"
    NEWEST = "newest"


_errors = partial(in_one_line, reports_interrupt=False)
_ONLY_BACKUPS = "Only `ridgeline index backup` keeps the evidence levels verified and replicated."


def _pause_collector(context: typer.Context) -> None:
    """Over a whole large file or index, it would keep scanning millions of objects, none in a cycle."""
    gc.disable()
    context.call_on_close(gc.enable)


def _print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def _print_json_array(items: Iterable[Any]) -> None:
    """An item a line, as they come."""
    separator = "[\n"
    for item in items:
        sys.stdout.write(separator + json.dumps(item))
        separator = ",\n"
    print("[]" if separator == "[\n" else "\n]")


@app.command("import")
def import_files(
    context: typer.Context,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Known by content; - is stdin.")],
    as_json: AsJson = False,
    db: Db = None,
) -> None:
    """Add manifests, submissions, saved run pages, exports or traces: all of them, or nothing."""
    with _errors():
        from ..index import display, ingest, store
        from ..index.formats import readers

        _pause_collector(context)
        bundle = readers.read(files)
        with store.writing(db) as connection:
            outcome = ingest.ingest(connection, bundle)
        if as_json:
            _print_json(vars(outcome))
            return
        for title, counts in zip(("Added", "Already had", "Skipped"), vars(outcome).values(), strict=True):
            if counts:
                print(f"{title} {', '.join(display.counted(count, noun) for noun, count in counts.items())}.")
        if outcome.skipped["verifications"]:
            print(_ONLY_BACKUPS)


@app.command()
def runs(
    query: Annotated[
        list[str] | None,
        typer.Argument(metavar="QUERY", help="Words, axes (tokens=2048), filters (gpu:B200)."),
    ] = None,
    sort: Annotated[Sort, typer.Option(help="By group and rank, or by time observed.")] = Sort.NAME,
    limit: Annotated[
        int | None, typer.Option(min=1, max=10**9, help="Runs a page (default: 50; with --json, all).")
    ] = None,
    page: Annotated[int | None, typer.Option(min=1, max=10**9, help="Which page.")] = None,
    as_json: AsJson = False,
    db: Db = None,
) -> None:
    """Search the runs, and rank each within its comparison group.

    Filters: op, family, model, gpu, arch, dtype, shape, layout, framework, language, cuda, trust, license, \
source, installable, status, implementation. A suite answers an axis only as case:tokens=2048.
    """
    with _errors():
        from ..index import display, find, store, views

        text = " ".join(query or [])
        order: find.Order = sort.value
        with store.reading(db) as connection:
            paged = partial(find.search, connection, text, order, page or 1, limit or views.PAGE_SIZE)
            if as_json:
                _print_json_array(paged()["runs"] if limit or page else find.every(connection, text, order))
                if wider := find.with_suites(connection, text):
                    typer.echo(display.suites_hint(wider), err=True)
                return
            from ..index import terminal

            matches = paged()
            if find.count(connection):
                terminal.print_matches(matches)
            else:
                print(terminal.EMPTY.format(store.location(db)))


@app.command()
def show(run: RunName, as_json: AsJson = False, db: Db = None) -> None:
    """Show a run: its result, rank, protocol, environment, cases and notes."""
    with _errors():
        from ..index import details, store, terminal

        with store.reading(store.existing(db)) as connection:
            found = details.details(connection, run)
        (_print_json if as_json else terminal.print_details)(found)


@app.command()
def compare(
    names: Annotated[list[str], typer.Argument(metavar="RUN...", help="2 to 8 runs, the baseline first.")],
    fail_if_slower: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", help="Exit with 1 if a run is this much slower, or not comparable."),
    ] = None,
    as_json: AsJson = False,
    db: Db = None,
) -> None:
    """Compare runs with the first, case by case, or say what makes them incomparable."""
    with _errors():
        from ..index import compare as comparing
        from ..index import display, store, terminal

        if fail_if_slower is not None and not 0 <= fail_if_slower < math.inf:
            raise ValueError(f"--fail-if-slower takes a percentage of 0 or more, got {fail_if_slower}")
        with store.reading(store.existing(db)) as connection:
            comparison = comparing.compare(connection, names)
        (_print_json if as_json else terminal.print_comparison)(comparison)
    if fail_if_slower is None:
        return
    if not comparison["comparable"]:
        typer.echo("Failed: the runs are not comparable.", err=True)
        raise typer.Exit(1)
    if slower := comparing.slower_than(comparison, fail_if_slower):
        culprits = ", ".join(display.short(run["digest"]) for run in slower)
        typer.echo(f"Failed: over {fail_if_slower:g}% slower than the first run: {culprits}.", err=True)
        raise typer.Exit(1)


@app.command()
def export(
    context: typer.Context,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FILE", help="Compressed if it ends in .zst; - is stdout."),
    ],
    db: Db = None,
) -> None:
    """Write the runs, notes and retractions as JSON lines that `import` merges into another index."""
    with _errors():
        from ..index import backups, display, store
        from ..index.formats import export_writer

        _pause_collector(context)
        backups.check_destination(output, store.existing(db), exporting=True)
        printing = str(output) in ("-", "/dev/stdout")  # which may be a file, opened to append
        with store.reading(db, untouched=True, whole=not printing and output.is_file()) as connection:
            if printing:
                written = export_writer.send(connection, sys.stdout.buffer, compress=False)
                sys.stdout.flush()
            else:
                written = export_writer.export(connection, output)
            verified = export_writer.verified_runs(connection)
        typer.echo(f"Wrote {display.counted(written, 'runs')}.", err=True)
        if verified:
            typer.echo(
                f"Left out the verification of {display.counted(verified, 'runs')}. {_ONLY_BACKUPS}", err=True
            )


@app.command()
def backup(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The copy to write.")],
    db: Db = None,
) -> None:
    """Copy the whole index into one checked file, even while it is in use."""
    with _errors():
        from ..index import backups, display, store

        backups.check_destination(output, store.existing(db), exporting=False)
        written = backups.back_up(store.location(db), output)
        print(f"Backed up {display.counted(written, 'runs')} to {output}.")


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `backup` wrote.")], db: Db = None
) -> None:
    """Replace the index by a backup. The index that was there is kept under another name."""
    with _errors():
        from ..index import backups, store

        index = store.location(db)
        if index.exists() and (not index.is_file() or index.samefile(store.existing(file))):
            raise ValueError(f"{index} is {'the backup itself' if index.is_file() else 'not a regular file'}")
        with store.reading(store.existing(file), untouched=True) as connection:
            kept = backups.restore(connection, index)
        print(f"Restored {index}." + (f" What it held before is now {kept}." if kept else ""))


@app.command()
def check(context: typer.Context, db: Db = None) -> None:
    """Read the whole index for damage, and check that its lists and ranks follow from its records."""
    with _errors():
        from ..index import display, find, repair, store

        _pause_collector(context)
        with store.reading(store.existing(db), untouched=True, whole=True) as connection:
            repair.check(connection)
            print(f"The index is sound: {display.counted(find.count(connection), 'runs')}.")


@app.command()
def rebuild(context: typer.Context, db: Db = None) -> None:
    """Set damaged records aside, and derive the lists, ranks and search terms afresh from the rest."""
    with _errors():
        from ..index import repair, store

        _pause_collector(context)
        with store.writing(index := store.existing(db)) as connection:
            set_aside = repair.mend(connection)
            repair.verify(connection)
            kept = store.keep(index, "damaged") if set_aside else index
        store.report(set_aside, kept)
        print("Rebuilt the lists, ranks and search terms.")


@app.command()
def retract(run: RunToChange, reason: Reason, actor: Actor = None, db: Db = None) -> None:
    """Take a run out of the rankings for good. It stays readable, with the reason."""
    with _errors():
        from ..index import corrections, store

        with store.writing(store.existing(db)) as connection:
            digest = corrections.retract(connection, run, reason, actor)
        print(f"Retracted {digest}.")


@app.command()
def supersede(
    run: RunToChange,
    correction: Annotated[
        str, typer.Argument(metavar="CORRECTION", help="A ranked run of the same workload and hardware.")
    ],
    reason: Reason,
    actor: Actor = None,
    db: Db = None,
) -> None:
    """Replace a run in the rankings by one that corrects it. It stays readable, with the reason."""
    with _errors():
        from ..index import corrections, store

        with store.writing(store.existing(db)) as connection:
            digest = corrections.supersede(connection, run, correction, reason, actor)
        print(f"Superseded {digest}.")


@app.command()
def serve(
    host: Annotated[
        str, typer.Option(help="On anything but loopback, the index is read-only.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Answer to this name too, as behind a proxy; read-only."),
    ] = None,
    db: Db = None,
) -> None:
    """Serve the index as web pages and a JSON API."""
    with _errors():
        from ..index.web import server

        server.serve(db, host, port, allow_host or [])
