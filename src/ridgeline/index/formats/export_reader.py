"""Reads KernelIndex's export: JSON lines of `{table, row}`, linked by ids, with a few tables of our own."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, Literal

from ..bundle import NO_REASON, THE_SOURCE, Arrival, Bundle, Correction, Note, verify
from ..corrections import NOTE_SHAPES
from ..digests import Json, dumps, primary
from ..documents import located
from ..manifests import DIGEST, INSTANT, NAME
from ..validation import Shape, array, integer, loose, table, text

EXPORT_VERSION = 2  # every earlier one must keep importing; tests/index/stored has a file of each
NOTE_TABLES = {"attestation": "run_attestations", "issue": "run_issues"}

_ID = text(100, "[0-9A-Za-z_-]+")
_REASON = text(4000)
_NOTE = {"id": _ID, "runId": _ID, "body": Any, "createdAt": INSTANT}
_LINE = Shape(loose({"table": text(100, "[A-Za-z0-9_]+"), "row": table(str, Any)}))
# fmt: off
_ROWS = {name: Shape(loose(columns)) for name, columns in {
    "ridgeline_export": {"version": integer(1), "verifiedRuns?": integer(1)},
    "ridgeline_export_end": {},
    "sources": {"id": _ID, "slug": NAME, "name": text(200), "kind?": text(100), "policy?": table(str, Any)},
    "projects": {"id": _ID, "slug": NAME, "manifest": Any},
    "operations": {
        "id": _ID, "slug": NAME, "tags?": array(text(200)), "semanticDigest": DIGEST, "manifest": Any,
    },
    "operation_aliases": {"operationId": _ID, "alias": text(200)},
    "workloads": {"id": _ID, "operationId": _ID, "workloadDigest": DIGEST, "manifest": Any},
    "implementations": {
        "id": _ID, "projectId?": _ID, "slug?": NAME, "implementationDigest": DIGEST, "manifest": Any,
    },
    "benchmark_runs": {
        "id": _ID, "sourceId?": _ID, "workloadId?": _ID, "implementationId?": _ID, "runDigest": DIGEST,
        "comparisonKey?": DIGEST, "primaryValue?": Any, "publishedAt?": INSTANT, "supersedesId?": _ID,
        "retractedAt?": INSTANT, "retractionReason?": Any, "supersession?": Any, "manifest": Any,
        "page?": table(text(100), text(500)), "supersededElsewhere?": Any,
    },
    "record_events": {"runId": _ID, "previousRunId?": _ID, "cause": text(100)},
    "loose_manifests": {"digest": DIGEST, "manifest": Any},
    "artifact_bodies": {"digest": DIGEST, "body": Any},
    "run_attestations": _NOTE,
    "run_issues": {**_NOTE, "state": Literal["open", "resolved", "dismissed"]},
}.items()}
# fmt: on
_AUDIT = Shape(loose({"reason?": _REASON, "actor?": text(200), "at?": INSTANT}))


def read_export(bundle: Bundle, lines: Iterable[tuple[int, Any]]) -> None:
    """Digests, keys and values are recomputed and must match. Evidence and `new_run` events are derived."""
    ids: dict[tuple[str, str], str] = {}  # (table, id) -> digest or slug
    rows: dict[str, list[tuple[int, Json]]] = defaultdict(list)
    for line, value in lines:
        with located(f"line {line}"):
            name, columns = _LINE(value).values()
            if name not in _ROWS:
                if name != "measurements":  # copies of what the runs' manifests say
                    bundle.skipped[name.replace("_", " ")] += 1
                continue
            with located(name):
                row = _ROWS[name]({key: item for key, item in columns.items() if item is not None})
                if identity := _add_content(bundle, name, row):
                    if ids.setdefault((name, row["id"]), identity) != identity:
                        raise ValueError(f"the id {row['id']} is used twice")
            rows[name].append((line, row))
    if len(rows["ridgeline_export"]) > len(rows["ridgeline_export_end"]):
        raise ValueError("the export is cut short: its last line is missing")

    links = _Links(bundle, ids)
    for name in ("operation_aliases", "workloads", "implementations", "record_events", "benchmark_runs"):
        for line, row in rows[name]:
            with located(f"line {line}: {name}"):
                getattr(links, name)(row)
    for note_type, name in NOTE_TABLES.items():
        for line, row in rows[name]:
            with located(f"line {line}: {name}"):
                body, run = NOTE_SHAPES[note_type](row["body"]), links.find("benchmark_runs", row["runId"])
                bundle.notes.append(Note(row["id"], run, note_type, body, row.get("state"), row["createdAt"]))


def _add_content(bundle: Bundle, name: str, row: Json) -> str | None:
    """Add what a row holds by itself. Returns what its id stands for, if it has one."""
    manifest = row.pop("manifest", None)
    match name:
        case "ridgeline_export" if row["version"] > EXPORT_VERSION:
            raise ValueError(f"export version {row['version']} is newer than this Ridgeline's; upgrade it")
        case "ridgeline_export" if "verifiedRuns" in row:
            bundle.skipped["verifications"] += row["verifiedRuns"]
            return None
        case "sources":
            source: Json = {key: row[key] for key in ("name", "kind", "policy") if key in row}
            dumps(source).encode()  # the policy is free-form, and must be storable
            if source != {
                "name": row["slug"]
            }:  # how an export writes a source that is known only by its slug
                bundle.sources.setdefault(row["slug"], source)
            return row["slug"]
        case "projects":
            return bundle.add(manifest, "SoftwareProject", slug=row["slug"])
        case "artifact_bodies":
            verify("digest", row["digest"], bundle.add_samples(row.pop("body")))
            return None
        case "loose_manifests":
            verify("digest", row["digest"], bundle.add(manifest, "BenchmarkProtocol", "ExecutionEnvironment"))
            return None
        case "operations":
            column = "semanticDigest"
            found = bundle.add(manifest, "OperationSpec", slug=row["slug"], tags=row.get("tags"))
        case "workloads":
            column, found = "workloadDigest", bundle.add(manifest, "WorkloadCase", "WorkloadSuite")
        case "implementations":
            column = "implementationDigest"
            found = bundle.add(manifest, "ImplementationRevision", slug=row.get("slug"))
        case "benchmark_runs":
            column, found = "runDigest", bundle.add_triple(manifest, page=row.get("page"))
        case _:
            return None
    verify(column, row[column], found)
    return found


class _Links:
    """Follows the ids in each table's rows, once every row is known. A method per table."""

    def __init__(self, bundle: Bundle, ids: dict[tuple[str, str], str]) -> None:
        self.bundle, self.ids = bundle, ids
        self.heirs: dict[str, str] = {}  # a retracted run's id -> the leader that it left

    def find(self, name: str, row_id: str) -> str:
        if (name, row_id) not in self.ids:
            raise ValueError(f"unresolved reference: no row {row_id} in {name}")
        return self.ids[name, row_id]

    def operation_aliases(self, row: Json) -> None:
        extra = self.bundle.manifests[self.find("operations", row["operationId"])].extra
        if row["alias"] not in extra.setdefault("aliases", []):
            extra["aliases"].append(row["alias"])

    def workloads(self, row: Json) -> None:
        operation = self.bundle.spec(row["workloadDigest"])["operationSpecDigest"]
        verify("operationId", self.find("operations", row["operationId"]), operation)

    def implementations(self, row: Json) -> None:
        if "projectId" in row:
            extra = self.bundle.manifests[row["implementationDigest"]].extra
            extra.setdefault("project", self.find("projects", row["projectId"]))

    def record_events(self, row: Json) -> None:
        if row["cause"] == "retraction" and "previousRunId" in row:
            self.heirs[row["previousRunId"]] = self.find("benchmark_runs", row["runId"])

    def benchmark_runs(self, row: Json) -> None:
        run, spec = row["runDigest"], self.bundle.spec(row["runDigest"])
        for part in ("workload", "implementation"):
            if f"{part}Id" in row:
                verify(f"{part}Id", self.find(f"{part}s", row[f"{part}Id"]), spec[f"{part}Digest"])
        if "primaryValue" in row:
            verify("primaryValue", row["primaryValue"], primary(spec).value)
        self.bundle.runs[run] = Arrival(
            published=row.get("publishedAt"),
            source=self.find("sources", row["sourceId"]) if "sourceId" in row else None,
            uid=row["id"].lower(),
            partial="workloadId" not in row or "implementationId" not in row,
            comparison_key=row.get("comparisonKey", ""),
        )
        if "retractedAt" in row:
            self._correct(
                run, "retract", self.heirs.get(row["id"]), row.get("retractionReason"), row["retractedAt"]
            )
        if "supersededElsewhere" in row:
            self._correct(run, "supersede", None, row["supersededElsewhere"], spec["observedAt"])
        if "supersedesId" in row:
            if (original := self.find("benchmark_runs", row["supersedesId"])) == run:
                raise ValueError("a run can't supersede itself")
            at = row.get("publishedAt") or spec["observedAt"]
            self._correct(original, "supersede", run, row.get("supersession"), at)

    def _correct(self, run: str, action: str, successor: str | None, why: Any, at: str) -> None:
        audit = _AUDIT({"reason": why} if isinstance(why, str) else why or {})
        reason, actor = audit.get("reason", NO_REASON), audit.get("actor", THE_SOURCE)
        self.bundle.corrections.append(Correction(run, action, successor, reason, actor, audit.get("at", at)))
