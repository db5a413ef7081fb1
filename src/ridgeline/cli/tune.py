"""`ridgeline tune`."""

import json as json_module
import os
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .errors import in_one_line
from .options import Suites

if TYPE_CHECKING:
    from rich.table import Table

    from ..backends.gpu.tables import Choice
    from ..bench.tuning.search import Trial

MAX_WORKERS = 16
BYTES_PER_WORKER = 4 * 2**30  # each holds a CUDA context and a case's inputs


def tune(
    suites: Suites = None,
    seconds: Annotated[
        float, typer.Option(min=1, metavar="N", help="The time budget for all suites together.")
    ] = 600,
    wide: Annotated[bool, typer.Option("--wide", help="Tune the shapes of other models too.")] = False,
    hopper: Annotated[
        bool, typer.Option("--hopper", help="On sm_90, try the warp-specialised Gluon kernels too.")
    ] = False,
    device: Annotated[str, typer.Option(metavar="NAME", help="cuda or cuda:N.")] = "cuda",
    folder: Annotated[
        Path | None,
        typer.Option(file_okay=False, metavar="DIR", help="Save the table here, not in the user's cache."),
    ] = None,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, metavar="FILE", help="Save every measurement.")
    ] = None,
) -> None:
    """Find the fastest right launch configurations for this GPU."""
    with in_one_line():
        _tune(suites or [], time.monotonic() + seconds, wide, hopper, device, folder, json)


def _tune(
    names: list[str],
    deadline: float,
    wide: bool,
    hopper: bool,
    device_name: str,
    folder: Path | None,
    json: Path | None,
) -> None:
    import torch

    from ..bench.suites import select_cases
    from ..measure.gpu_timer import GpuTimer
    from ..measure.hardware import select_device
    from ..measure.screen import make_console, say
    from ..measure.timer import one_line

    device = select_device(device_name)
    selection = select_cases(names, True, wide, [], device)
    if device.type != "cuda":
        raise ValueError(f"only GPU kernels are tuned: expected cuda or cuda:N, got {device_name}")

    from ..backends.gpu import tables
    from ..backends.gpu.device import describe
    from ..bench.tuning.pool import Workers
    from ..bench.tuning.search import Search, choose_winners

    gpu, folder, log, console = describe(device), folder or tables.user_folder(), [], make_console()
    if hopper and not gpu.runs_hopper_kernels:
        raise ValueError(f"--hopper: expected an sm_90 GPU, got {gpu.name} (sm_{gpu.capability})")
    # An unwritable path should fail now, not minutes later.
    path = tables.save(folder, gpu, [])
    if json is not None:
        json.touch()
    room = torch.cuda.mem_get_info(device)[0] // BYTES_PER_WORKER - 4
    with closing(Workers(max(1, min(len(os.sched_getaffinity(0)), MAX_WORKERS, room)))) as workers:
        search = Search(gpu, device, GpuTimer(device, min_rounds=11, max_rounds=21), workers, hopper)
        for done, (name, cases) in enumerate(selection.items()):
            search.report = lambda case, name=name: typer.echo(f"{name} {case.name}", err=True)  # type: ignore[misc]
            trials: list[Trial] = []
            try:
                search.run(cases, (deadline - time.monotonic()) / (len(selection) - done), trials)
            except RuntimeError as error:
                raise OSError(
                    f"tuning {name} stopped, and its winners so far are in {path}: {one_line(error)}"
                ) from None
            finally:
                trials = [trial for trial in trials if trial.timings]
                winners = choose_winners(trials)
                tables.save(folder, gpu, winners)
                log += [_describe(trial) for trial in trials]
                if json is not None:
                    json.write_text(json_module.dumps(log))
            console.print(
                _summarize(name, trials, winners)
                if trials
                else f"{name}: no time was left, or there is nothing to tune"
            )
    say(console, f"Saved to {path}")


def _summarize(suite: str, trials: "list[Trial]", winners: "list[Choice]") -> "Table":
    from rich.table import Table

    table = Table("case", "tried", "wrong", "before µs", "after µs", title=suite, box=None)
    won = {(winner.shape, winner.sizes): winner.config for winner in winners}
    for trial in trials:
        configs = (trial.choice.config, won.get((trial.choice.shape, trial.choice.sizes)))
        latencies = [f"{trial.ranking[config]:.2f}" if config in trial.ranking else "-" for config in configs]
        wrong = sum(timing.status == "wrong" for timing in trial.timings.values())
        table.add_row(trial.case.name, str(len(trial.timings)), str(wrong), *latencies)
    return table


def _describe(trial: "Trial") -> dict[str, Any]:
    timings = [{"config": config._asdict(), **asdict(timing)} for config, timing in trial.timings.items()]
    return {"suite": trial.choice.op, "case": trial.case.name, "timings": timings}
