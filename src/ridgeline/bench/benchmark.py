"""Runs the chosen cases, and sends each result to the screen, the JSON file and the index."""

import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from rich.console import Console

from ..measure import recording
from ..measure.hardware import describe, timer_for
from ..measure.screen import progress_bar
from .contract import Selection, Suite, matches
from .reports import run_tables
from .results import BenchRun
from .runner import Runner


class Benchmark:
    def __init__(
        self,
        suites: Mapping[str, Suite],
        selection: Selection,
        device: torch.device,
        only: list[str],
        skip: list[str],
    ) -> None:
        """`only` and `skip` are globs that choose the peers."""
        peers = sorted(
            {
                peer
                for name, cases in selection.items()
                for case in cases
                for peer in suites[name].peers(case, device)
            }
        )
        for glob in only:
            if not any(matches(name, [glob]) for name in peers):
                raise ValueError(f"no peer matches {glob!r}; choose from {', '.join(peers)}")
        self._suites, self._selection, timer = suites, selection, timer_for(device)
        self._runner = Runner(
            device, timer, lambda name: matches(name, only or ["*"]) and not matches(name, skip)
        )
        notes = {name: suites[name].note for name in selection}
        self._run = BenchRun(describe(device, timer), self._runner.roofline.limits, notes=notes)

    def measure(self, console: Console, json: Path | None, record: bool, db: Path | None) -> BenchRun:
        """An interruption shows and records what has finished, as a smaller suite, and is raised again."""
        run, total = self._run, sum(map(len, self._selection.values()))
        # An unwritable path fails now, but an older run stays until there is a new result.
        if json and not json.is_file():
            run.save(json)
        run_tables.print_environment(console, run)
        with progress_bar(console) as progress:
            bar = progress.add_task("", total=total)
            for suite, cases in self._selection.items():
                try:
                    for case in cases:
                        title, done = f"{suite} {case.name}", len(run.cases)
                        progress.update(bar, description=title, completed=done, refresh=True)
                        if progress.disable:
                            print(f"[{done + 1}/{total}] {title}", file=sys.stderr)
                        run.cases.append(self._runner.run(self._suites[suite], case))
                        run.complete = len(run.cases) == total
                        if json:
                            run.save(json)
                finally:
                    if suite in run.by_suite():
                        note = self._record(suite, db) if record else None
                        run_tables.print_suite(console, run, suite)
                        if note:
                            print(note, file=sys.stderr)  # Rich prints it above the progress bar
        return run

    def _record(self, suite: str, db: Path | None) -> str:
        from .reports.suite_records import record

        machine = recording.machine(self._runner.device)
        try:
            digests = record(self._run, self._suites[suite], self._selection[suite], machine, db)
        except (OSError, ValueError) as error:
            return f"warning: {suite} was not recorded in the index: {error}"
        runs = ", ".join(f"{name} {digest[7:19]}" for name, digest in digests.items())
        return f"Recorded in the index: {runs}."
