"""Validated records on their way into the index, from files or from a measurement."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from . import manifests
from .digests import API_VERSION, Json, digest, manifest_digest, timestamp
from .documents import located
from .lookup import Stored
from .manifests import AXES, DURATION, INTERVAL, STATUS
from .validation import Shape, array, mapping, text

_SERVING = {
    "ModelRevision": "model revisions",
    "ServingStackRevision": "serving stack revisions",
    "ServingConfiguration": "serving configurations",
    "ServingWorkload": "serving workloads",
    "ServingRun": "serving runs",
}
SAMPLES_FORMAT = "ridgeline-samples/1"
_CASE = {"id": text(200), "name": text(200), "axes": AXES, "status": STATUS, "samplesNs": array(DURATION)}
_FIGURES = {"medianNs?": DURATION, "confidence95?": INTERVAL, "limitNs?": DURATION}
_SAMPLES = Shape(
    mapping({"format": Literal["ridgeline-samples/1"], "cases": array(mapping(_CASE | _FIGURES))})
)


@dataclass
class Arrival:
    """What is known of a run beside its manifest."""

    published: str | None
    source: str | None = None
    uid: str | None = None
    partial: bool = False  # from a run page, which has no workload or implementation
    comparison_key: str = ""  # its first digits, if the file states them


# For an imported correction that doesn't say why, or by whom.
NO_REASON = "No reason was published."
THE_SOURCE = "the source"


@dataclass
class Correction:
    run: str
    action: str
    successor: str | None
    reason: str
    actor: str
    at: str


@dataclass
class Note:
    id: str
    run: str
    type: str
    body: Json
    state: str | None
    at: str


@dataclass
class Bundle:
    manifests: dict[str, Stored] = field(default_factory=dict)  # by digest
    runs: dict[str, Arrival] = field(default_factory=dict)
    projects: dict[str, Json] = field(default_factory=dict)  # by slug
    sources: dict[str, Json] = field(default_factory=dict)
    artifacts: dict[str, Json] = field(default_factory=dict)
    corrections: list[Correction] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)
    place: str = ""  # the file being read
    places: dict[str, str] = field(default_factory=dict)  # by digest
    created: str = field(default_factory=timestamp)
    _built: dict[tuple[object, str], str] = field(default_factory=dict)

    def add(self, value: Any, *kinds: str, slug: str | None = None, **extra: Any) -> str:
        """Add a manifest of one of these kinds. Returns its digest, or a project's slug."""
        manifest = manifests.parse(value, *kinds)
        slug = slug or manifest["metadata"]["name"]
        if manifest["kind"] == "SoftwareProject":
            self.projects.setdefault(slug, manifest)
            return slug
        found = manifest_digest(manifest)
        known = self.manifests.setdefault(found, Stored(slug, {}, manifest)).extra
        known |= {key: item for key, item in extra.items() if item and key not in known}
        self.places.setdefault(found, self.place)
        if manifest["kind"] == "BenchmarkRun" and found not in self.runs:
            source = manifest["spec"].get("sourceNative", {}).get("source")
            self.runs[found] = Arrival(self.created, source)
        return found

    def new(self, kind: str, metadata: Json, spec: Json, **extra: Any) -> str:
        """Add a manifest of our own making."""
        with located(kind):
            return self.add(
                {"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}, **extra
            )

    def once(self, build: Callable[..., str], *arguments: Any) -> str:
        """`build(self, *arguments)`, remembered: thousands of runs repeat the same few manifests."""
        if (key := (build, repr(arguments))) not in self._built:
            self._built[key] = build(self, *arguments)
        return self._built[key]

    def add_triple(self, triple: Any, **extra: Any) -> str:
        """Add `{run, protocol, environment}`, which must belong together. Returns the run's digest."""
        if not isinstance(triple, dict) or triple.keys() != {"run", "protocol", "environment"}:
            raise ValueError("expected exactly run, protocol and environment")
        with located("run"):
            run = self.add(triple["run"], "BenchmarkRun", **extra)
        for part, kind in (("protocol", "BenchmarkProtocol"), ("environment", "ExecutionEnvironment")):
            with located(part):
                found = self.once(Bundle.add, triple[part], kind)
            verify(f"{part}Digest", self.spec(run)[f"{part}Digest"], found)
        return run

    def add_samples(self, value: Any) -> str:
        samples = _SAMPLES(value)
        self.artifacts[found := digest(samples)] = samples
        return found

    def skip_serving(self, value: Any) -> bool:
        """Count a serving manifest, bare or wrapped, as skipped. Says whether it was one."""
        inner = value.get("run", value.get("manifest", value)) if isinstance(value, dict) else None
        noun = _SERVING.get(str(inner.get("kind"))) if isinstance(inner, dict) else None
        if noun:
            self.skipped[noun] += 1
        return bool(noun)

    def spec(self, digest: str) -> Json:
        return self.manifests[digest].manifest["spec"]


def verify(name: str, stated: Any, computed: Any) -> None:
    if stated != computed:
        raise ValueError(f"{name} mismatch: the file states {stated!s:.80}, but its content gives {computed}")
