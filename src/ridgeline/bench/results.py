"""What a benchmark run records, the figures derived from it, and its JSON file. Times are microseconds."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean, geometric_mean

from ..measure.figures import Limits, Timing, geomean, sol_score

FORMAT = "ridgeline-bench/1"
MAX_FILE_BYTES = 256 * 2**20  # many times a run of every case


@dataclass
class CaseResult:
    suite: str
    name: str
    flops: int
    bytes: int
    compute_us: float  # the arithmetic at the measured matrix rate
    memory_us: float  # the traffic at the measured copy bandwidth
    ours: Timing
    peers: dict[str, Timing] = field(default_factory=dict)
    oracle: str | None = None

    @property
    def passed(self) -> bool:
        return self.ours.status == "ok"

    @property
    def limit_us(self) -> float:
        return max(self.compute_us, self.memory_us)

    @property
    def share_of_limit(self) -> float | None:
        return self.limit_us / self.ours.median_us if self.passed else None

    @property
    def ratios(self) -> dict[str, float]:
        """Each timed peer's latency over ours."""
        timed = {name: peer for name, peer in self.peers.items() if self.passed and peer.status == "ok"}
        return {name: peer.median_us / self.ours.median_us for name, peer in timed.items()}

    @property
    def fastest_peer(self) -> str | None:
        ratios = self.ratios
        return min(ratios, key=ratios.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        return min(self.ratios.values(), default=None)

    @property
    def score(self) -> float | None:
        """SOL-ExecBench's score, with the fastest peer as the baseline."""
        if not self.passed:
            return 0.0
        if self.fastest_peer is None:
            return None
        # The limit is only measured. A case that beats it would otherwise outweigh the rest of a mean.
        return min(
            sol_score(self.ours.median_us, self.peers[self.fastest_peer].median_us, self.limit_us), 1.0
        )


@dataclass
class SuiteSummary:
    """Geometric means over the cases that passed; the score is an arithmetic mean with failures as 0."""

    cases: int
    passed: int
    latency_us: float | None
    ratio: float | None
    share_of_limit: float | None
    score: float | None
    peer_ratios: dict[str, tuple[float, int]]  # with the number of cases that the peer was timed on


def summarize(cases: list[CaseResult]) -> SuiteSummary:
    passed = [case for case in cases if case.passed]
    scores = [case.score for case in cases if case.score is not None]
    by_peer: dict[str, list[float]] = {}
    for case in passed:
        for name, ratio in case.ratios.items():
            by_peer.setdefault(name, []).append(ratio)
    return SuiteSummary(
        cases=len(cases),
        passed=len(passed),
        latency_us=geomean(case.ours.median_us for case in passed),
        ratio=geomean(case.ratio for case in passed),
        share_of_limit=geomean(case.share_of_limit for case in passed),
        score=fmean(scores) if scores else None,
        peer_ratios={name: (geometric_mean(ratios), len(ratios)) for name, ratios in by_peer.items()},
    )


@dataclass
class BenchRun:
    environment: dict[str, str]
    limits: Limits
    cases: list[CaseResult] = field(default_factory=list)
    notes: dict[str, str] = field(default_factory=dict)  # by suite
    complete: bool = False

    def by_suite(self) -> dict[str, list[CaseResult]]:
        suites: dict[str, list[CaseResult]] = {}
        for case in self.cases:
            suites.setdefault(case.suite, []).append(case)
        return suites

    def save(self, path: Path) -> None:
        """Replace the file in one step, so that a killed run leaves the last whole version."""
        data = {"format": FORMAT, **asdict(self)}
        data["summaries"] = {name: asdict(summarize(cases)) for name, cases in self.by_suite().items()}
        for row, case in zip(data["cases"], self.cases, strict=True):
            row["derived"] = {
                "median_us": case.ours.median_us if case.passed else None,
                **{key: getattr(case, key) for key in ("fastest_peer", "ratio", "share_of_limit", "score")},
            }
        if path.exists() and not path.is_file():  # replacing /dev/null would break the machine
            raise ValueError(f"{path} is not a regular file, and a run is saved again after each case")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(path.name + ".partial")
        partial.write_text(json.dumps(data, allow_nan=False) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "BenchRun":
        from ..index.formats.text_file import read_text
        from ..index.validation import Shape

        try:
            data = json.loads(read_text(path, MAX_FILE_BYTES))
            if not isinstance(data, dict) or data.get("format") != FORMAT:
                raise ValueError("it doesn't name that format")
            run = Shape(cls)(data)
            _check_figures(run)
        except (RecursionError, ValueError) as error:
            raise ValueError(f"{path} is not a {FORMAT} file: {error}") from None
        return run


def _check_figures(run: BenchRun) -> None:
    """Rejects values that the tables and plots couldn't divide by, or take the logarithm of."""
    if run.environment.get("device") not in ("cpu", "cuda") or "hardware" not in run.environment:
        raise ValueError("environment: needs its hardware, and a device of cpu or cuda")
    if not all(0 <= rate < 1e30 for rate in (run.limits.bytes_per_s, *run.limits.flops_per_s.values())):
        raise ValueError("limits: needs finite rates")
    for index, case in enumerate(run.cases):
        timed = [timing for timing in (case.ours, *case.peers.values()) if timing.status == "ok"]
        figures = [sample for timing in timed for sample in timing.samples_us or [0]]
        figures += [case.bytes, *[case.limit_us] * case.passed]
        if not all(1e-9 < figure < 1e30 for figure in figures) or not 0 <= case.flops < 1e30:
            raise ValueError(f"cases.{index}: needs positive sizes and limits, and samples where it is ok")
