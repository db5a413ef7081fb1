"""Draws a run's roofline and its per-case ratios."""

from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..results import BenchRun, summarize


def draw(run: BenchRun, folder: Path) -> list[Path]:
    """Write `roofline-<device>.png` and `ratios-<device>.png` into the folder."""
    if not any(case.passed for case in run.cases):
        raise ValueError("nothing to plot: no case passed")
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for name, figure in {"roofline": _roofline(run), "ratios": _ratios(run)}.items():
        figure.suptitle(run.environment["hardware"])
        paths.append(folder / f"{name}-{run.environment['device']}.png")
        figure.savefig(paths[-1], dpi=110)
    return paths


def _roofline(run: BenchRun) -> Figure:
    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    for index, (suite, cases) in enumerate(run.by_suite().items()):
        passed = [case for case in cases if case.passed]
        rates = [case.flops / case.ours.median_us / 1e3 for case in passed]
        axes.scatter([case.flops / case.bytes for case in passed], rates, 18, f"C{index}", label=suite)
    intensities = [case.flops / case.bytes for case in run.cases]
    x = np.geomspace(min(intensities) / 2, max(intensities) * 2, 400)
    styles = cycle(["-", "--", ":", "-."])
    for (dtype, rate), style in zip(run.limits.flops_per_s.items(), styles, strict=False):
        roof = np.minimum(rate, x * run.limits.bytes_per_s) / 1e9
        axes.plot(x, roof, color="0.3", linestyle=style, linewidth=1, label=f"measured limit, {dtype}")
    axes.set(xscale="log", yscale="log", xlabel="FLOP per byte", ylabel="GFLOP/s")
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    return figure


def _ratios(run: BenchRun) -> Figure:
    suites = run.by_suite()
    figure = Figure(figsize=(12, 0.4 + 2.8 * len(suites)), layout="constrained")
    for index, (suite, cases) in enumerate(suites.items()):
        axes = figure.add_subplot(len(suites), 1, index + 1)
        ratios = [case.ratio or 0 for case in cases]
        bars = axes.bar(range(len(cases)), ratios, color=["C0" if ratio >= 1 else "C3" for ratio in ratios])
        labels = [f"{c.ratio:.2f}" if c.ratio else "no peer" if c.passed else "failed" for c in cases]
        axes.bar_label(bars, labels, fontsize=6)
        axes.axhline(1, color="0.3", linewidth=1)
        axes.set_xticks(range(len(cases)), [case.name for case in cases], rotation=35, ha="right", fontsize=7)
        mean = summarize(cases).ratio
        axes.set_title(f"{suite}: geometric mean {mean:.2f}×" if mean else suite, loc="left")
        axes.set_ylabel("fastest peer / ours")
        axes.margins(x=0.01, y=0.12)
    return figure
