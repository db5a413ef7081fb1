"""Everything that the index knows of one run."""

import json
from operator import itemgetter

from . import display, views
from .digests import Json, timestamp
from .listing import artifact_refs, axes_label
from .lookup import board, find_run, intact, load, load_body, related, select
from .schema import Db

MAX_NOTES = 200  # the newest; an export has them all


def details(db: Db, name: str, site: str | None = None) -> views.Details:
    """`site` is the address that the index is served at, for the citation's permalink."""
    row = find_run(db, name)
    [run] = views.runs(db, [row["id"]])
    digest, parts, stored = row["digest"], related(db, row["digest"]), load(db, row["digest"])
    spec, page = parts["run"]["spec"], stored.extra.get("page", {}) if stored else {}
    totals = board(db, row["grp"])
    audit = select(db, "corrections", "run = ?1 OR (successor = ?1 AND action = 'supersede')", digest)
    audit.sort(key=itemgetter("at", "action", "run"))
    written = sorted(select(db, "notes", "run = ?", digest), key=itemgetter("id"))
    notes: dict[str, list[Json]] = {"attestation": [], "issue": []}
    for note in sorted(written, key=itemgetter("at"), reverse=True)[:MAX_NOTES]:
        state = {"state": note["state"]} if note["state"] else {}
        with intact():
            notes[note["type"]].append(
                {"id": note["id"], **json.loads(note["body"]), **state, "at": note["at"]}
            )
    source = load_body(db, "sources", row["source"])
    if source is None and "source" in page:
        source = {"name": page["source"]}
    held = "SELECT 1 FROM artifacts WHERE digest = ?"
    return {
        **run,
        "ranked": totals["ranked"],
        "profile": row["profile"],
        "leader": totals["leader"],
        "runnerUp": totals["runner_up"],
        "measuredHere": bool(row["measured_here"]),
        "publishedAt": row["published"],
        "score": _score(parts["run"]),
        "cases": cases(db, parts),
        "artifacts": [
            {
                "name": kind,
                "uri": ref["uri"],
                "digest": ref["digest"],
                "stored": bool(db.execute(held, [ref["digest"]]).fetchone()),
            }
            for kind, ref in artifact_refs(spec)
        ],
        "corrections": [{key: entry[key] for key in views.AuditEntry.__annotations__} for entry in audit],  # type: ignore[misc]
        "attestations": notes["attestation"],
        "issues": notes["issue"],
        "noteCount": len(written),
        "citation": _citation(run, source["name"] if source else run["source"], site),
        "sourceDetails": source,
        "savedPage": page,
        "manifest": {role: parts[role] for role in ("run", "protocol", "environment")},
        "workloadManifest": parts.get("workload"),
        "operationManifest": parts.get("operation"),
        "implementationManifest": parts.get("implementation"),
    }


def cases(db: Db, parts: dict[str, Json]) -> list[views.RunCase]:
    """A suite's cases, with this run's figures for them if the index has its samples."""
    refs = artifact_refs(parts["run"]["spec"])
    samples: Json = next(
        filter(None, (load_body(db, "artifacts", ref["digest"]) for _, ref in refs)), {"cases": []}
    )
    measured = {case["id"]: case for case in samples["cases"]}
    listed: list[views.RunCase] = []
    for case in parts.get("workload", {"spec": {}})["spec"].get("cases", []):
        figures = measured.get(case["externalId"], {})
        listed.append(
            {
                "id": case["externalId"],
                "name": figures.get("name") or axes_label(case["axes"]) or case["externalId"],
                "axes": case["axes"],
                "status": figures.get("status"),
                "medianNs": figures.get("medianNs"),
                "confidence95": figures.get("confidence95"),
                "samples": len(figures.get("samplesNs", [])),
            }
        )
    return listed


def _score(manifest: Json) -> views.Score:
    figures = {each["metric"]: each["value"] for each in manifest["spec"].get("measurements", [])}
    figures |= manifest["spec"].get("sourceNative", {}).get("metrics", {})
    return {
        "solScore": figures.get("sol_score"),
        "speedup": figures.get("avg_speedup", figures.get("speedup_factor")),
        "baseline": manifest["metadata"].get("labels", {}).get("baseline", "reference"),
        "casesFaster": figures.get("fast_1_count"),
        "cases": figures.get("fast_1_total"),
    }


def _citation(run: views.Run, source: str | None, site: str | None) -> str:
    outcome = run["status"] if run["value"] is None else f"{display.result(run)} ({display.statistic(run)})"
    parts = [
        f"{run['implementation']} on {run['operation']}, {run['workload']}, {run['hardware']}: {outcome}",
        f"Source: {source or 'not stated'}",
        f"Run {run['id']}, {run['digest']}",
        f"{site or ''}/runs/{run['digest']}",
        f"Accessed {timestamp()[:10]}",
    ]
    return ". ".join(parts) + "."
