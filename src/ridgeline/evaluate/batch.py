"""Runs one problem or a folder of them, and sends each outcome to the traces, the screen and the index."""

import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TextIO

from rich.console import Console

from ..measure.screen import progress_bar, say
from . import cluster, outcome_tables, session, traces
from .job import EvalJob, Options, Overrides
from .journal import Journal
from .messages import Outcome


@dataclass(frozen=True)
class Reporting:
    console: Console
    output: Path | None = None
    json: bool = False
    verbose: bool = False
    record: bool = True
    db: Path | None = None


class Batch:
    def __init__(self, folder: Path | None, given: Overrides, options: Options, reporting: Reporting) -> None:
        self._reporting, self._console = reporting, reporting.console
        self._journal: Journal | None = None
        self._unread = 0
        self._jobs: dict[str, EvalJob] = {}
        if folder and is_dataset(folder, given):
            self._read_dataset(folder, given, options)
        else:
            job = EvalJob.read(folder, given, options, self._warn)
            self._jobs[job.definition.name] = job
        self._outcomes: dict[str, list[Outcome]] = {name: [] for name in self._jobs}
        self._names = {id(job): name for name, job in self._jobs.items()}

    def run(self, ray_address: str | None = None, restart: bool = False) -> bool:
        """Whether every workload passed. An interruption keeps what has finished, and is raised again."""
        with ExitStack() as stack:
            sinks = self._open_sinks(stack)
            self._resume(sinks, restart)
            progress = stack.enter_context(progress_bar(self._console))
            total, done = sum(len(job.workloads) for job in self._jobs.values()), self._count()
            bar = progress.add_task("workloads", total=total, completed=done)
            progress.refresh()
            try:
                for job, outcome in stack.enter_context(closing(self._evaluate(ray_address))):
                    if self._journal and outcome.machine != cluster.UNKNOWN:  # a lost task is tried again
                        self._journal.add(job, outcome)
                    self._keep(job, outcome, sinks)
                    if len(self._outcomes[self._names[id(job)]]) == len(job.workloads) and self._journal:
                        self._finish_in_dataset(job)
                    progress.update(bar, advance=1, refresh=True)
            finally:
                stack.close()
                self._report(is_complete=self._count() == total)
        return not self._unread and all(
            o.status == "PASSED" for kept in self._outcomes.values() for o in kept
        )

    def _read_dataset(self, folder: Path, given: Overrides, options: Options) -> None:
        if given.workload:
            raise ValueError(f"{folder} has no definition.json; pass --definition FILE with --workload")
        problems = sorted(path.parent for path in folder.rglob("definition.json"))
        if not problems:
            raise ValueError(f"there is no definition.json in {folder} or below it")
        for problem in problems:
            own = replace(given, solution=given.solution and problem / given.solution)
            try:
                self._jobs[str(problem.relative_to(folder))] = EvalJob.read(problem, own, options, self._warn)
            except ValueError as error:
                say(self._console, f"error: {error}", "red")
                self._unread += 1
        self._journal = Journal(folder.resolve(), given, options)

    def _warn(self, message: str) -> None:
        say(self._console, f"warning: {message}", "yellow")

    def _open_sinks(self, stack: ExitStack) -> list[TextIO]:
        sinks = [sys.stdout] if self._reporting.json else []
        if output := self._reporting.output:
            inputs = (path for job in self._jobs.values() for path in job.sources + job.tensors)
            if output.exists() and any(map(output.samefile, inputs)):
                raise ValueError(f"{output} is one of the inputs; choose another --output")
            output.parent.mkdir(parents=True, exist_ok=True)
            # An unwritable path fails now, but an older run's traces stay until there are new ones.
            sinks.append(stack.enter_context(output.open("a", encoding="utf-8")))
        return sinks

    def _resume(self, sinks: list[TextIO], restart: bool) -> None:
        if self._journal is None:
            return
        if restart:
            self._journal.discard()
        finished = self._journal.read()
        for job in self._jobs.values():
            for outcome in finished.get(job.digest, {}).values():
                self._keep(job, outcome, sinks)
        if self._count():
            self._console.print(
                f"Resuming after {self._count()} finished workloads (--restart starts again)."
            )

    def _evaluate(self, ray_address: str | None) -> Generator[tuple[EvalJob, Outcome], None, None]:
        pending = [
            (job, indices)
            for name, job in self._jobs.items()
            if (indices := sorted(set(range(len(job.workloads))) - {o.index for o in self._outcomes[name]}))
        ]
        yield from cluster.evaluate(ray_address, pending) if ray_address else _evaluate_here(pending)

    def _keep(self, job: EvalJob, outcome: Outcome, sinks: list[TextIO]) -> None:
        if not self._count() and self._reporting.output and self._reporting.output.is_file():
            sinks[-1].truncate(0)
        self._outcomes[self._names[id(job)]].append(outcome)
        for sink in sinks:
            print(traces.trace_line(job, outcome), file=sink, flush=True)

    def _count(self) -> int:
        return sum(map(len, self._outcomes.values()))

    def _finish_in_dataset(self, job: EvalJob) -> None:
        name = self._names[id(job)]
        done = sum(len(self._outcomes[other]) == len(found.workloads) for other, found in self._jobs.items())
        line = outcome_tables.progress_line(name, job, self._outcomes[name])
        say(self._console, f"[{done}/{len(self._jobs)}] {line}")
        if self._reporting.verbose:
            outcome_tables.print_problem(self._console, job, self._outcomes[name], verbose=True)
        self._record(job, self._outcomes[name])

    def _report(self, is_complete: bool) -> None:
        results = [(name, job, self._outcomes[name]) for name, job in self._jobs.items()]
        for staging in dict.fromkeys(o.staging for _, _, outcomes in results for o in outcomes if o.staging):
            say(self._console, f"Kept the staging folder {staging}")
        if self._journal is None:
            ((_, job, outcomes),) = results
            if not self._reporting.json or self._reporting.verbose:
                outcome_tables.print_problem(self._console, job, outcomes, self._reporting.verbose)
            self._record(job, outcomes)
        elif is_complete or self._count():
            outcome_tables.print_summary(self._console, results, self._unread)
            if is_complete:
                self._journal.discard()
            else:
                self._console.print("The same command resumes this run.")

    def _record(self, job: EvalJob, outcomes: list[Outcome]) -> None:
        if self._reporting.record:
            from .eval_records import record  # here, so that --no-record never imports the index

            measured = [outcome for outcome in outcomes if outcome.machine != cluster.UNKNOWN]
            try:
                digests = record(job, measured, self._reporting.db)
            except (OSError, ValueError) as error:
                self._warn(f"{job.definition.name} was not recorded in the index: {error}")
                return
            if digests and self._journal is None and not self._reporting.json:
                self._console.print(
                    f"Recorded: ridgeline index show {digests[0].removeprefix('sha256:')[:12]}"
                )


def is_dataset(folder: Path, given: Overrides) -> bool:
    return given.definition is None and not (folder / "definition.json").exists()


def _evaluate_here(pending: Sequence[tuple[EvalJob, list[int]]]) -> Iterator[tuple[EvalJob, Outcome]]:
    for job, indices in pending:
        with closing(session.evaluate(job, indices)) as outcomes:
            yield from ((job, outcome) for outcome in outcomes)
