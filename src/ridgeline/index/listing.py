"""Derives what lists show and search finds from a run's manifests, as far as the index has them."""

import re
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import NamedTuple

from . import terms
from .digests import Json, comparison_key, dumps, primary
from .lookup import Stored, intact, load, load_body
from .ranking import evidence_level
from .schema import Db, checked


class Contribution(NamedTuple):
    """What one manifest adds to each of its runs."""

    labels: dict[str, str]
    terms: set[str]


def title(manifest: Json) -> str:
    return manifest["metadata"].get("title") or manifest["metadata"]["name"]


def axes_label(axes: Json) -> str:
    return " ".join(f"{name}={value}" for name, value in axes.items())


def _operation(stored: Stored) -> Contribution:
    spec, tags = stored.manifest["spec"], stored.extra.get("tags", [])
    names = " ".join([stored.slug, title(stored.manifest), *stored.extra.get("aliases", [])])
    tensors = [argument["tensor"] for argument in spec["inputs"] if "tensor" in argument]
    filters = [("op", names), ("family", spec["family"]), *(("layout", t.get("layout")) for t in tensors)]
    filters += [("dtype", tensor["dtype"]) for tensor in tensors]
    filters += [("model", tag.removeprefix("model:")) for tag in tags if tag.startswith("model:")]
    found = terms.all_filter_terms(filters)
    found.update(terms.words(" ".join([names, spec["family"], *tags])), terms.endings(names))
    constants = {name: axis["value"] for name, axis in spec["axes"].items() if axis["role"] == "constant"}
    found.update(terms.axis_term(name, value) for name, value in constants.items())
    return Contribution({"operation": title(stored.manifest)}, found)


def _workload(stored: Stored) -> Contribution:
    spec = stored.manifest["spec"]
    if cases := spec.get("cases"):
        found = {terms.axis_term(*axis, in_suite=True) for case in cases for axis in case["axes"].items()}
        label = f"suite of {len(cases)} case{'s' * (len(cases) > 1)}"
        if selection := stored.manifest["metadata"].get("labels", {}).get("selection"):
            label += f" ({selection})"
        return Contribution({"workload": label}, found)
    filters = []
    for tensor in spec["tensors"].values():
        layout = "strided" if _is_strided(tensor) else "contiguous"
        filters += [("shape", str(tensor["shape"])), ("dtype", tensor["dtype"]), ("layout", layout)]
    found = terms.all_filter_terms(filters) | {terms.axis_term(*axis) for axis in spec["axes"].items()}
    return Contribution({"workload": axes_label(spec["axes"]) or title(stored.manifest)}, found)


def _is_strided(tensor: Json) -> bool:
    expected = 1
    for size, stride in zip(tensor["shape"][::-1], tensor.get("strides", [])[::-1], strict=False):
        if size > 1 and stride != expected:
            return True
        expected *= size
    return False


def _implementation(stored: Stored, project: Json | None) -> Contribution:
    spec = stored.manifest["spec"]
    revision = spec["projectRevision"]
    labels = {
        "implementation": title(stored.manifest),
        "project": project["spec"]["name"] if project else "",
        "revision": revision.get("version") or revision.get("commit", "")[:12],
    }
    filters = [
        ("language", spec["callable"]["language"]),
        ("framework", spec["callable"].get("interface")),
        ("license", spec["licensing"].get("concluded") or spec["licensing"].get("declared")),
        ("installable", "true" if spec.get("buildVariants") else "false"),
    ]
    # Where the operation leaves the dtype open, this is the only place that names it.
    if len(spec["support"]["dtypes"]) == 1:
        filters.append(("dtype", spec["support"]["dtypes"][0]))
    found = terms.all_filter_terms(filters)
    found.update(terms.words(f"{stored.slug} {spec['callable']['language']}"))
    return Contribution({key: label for key, label in labels.items() if label}, found)


def _environment(stored: Stored) -> Contribution:
    hardware, software = (stored.manifest["spec"][key] for key in ("hardware", "software"))
    cuda = software.get("cudaToolkit", "").split(".")
    filters = [
        ("gpu", hardware["product"]),
        ("arch", hardware["architecture"]),
        ("framework", software.get("framework", {}).get("name")),
        *(("cuda", ".".join(cuda[:length])) for length in (1, 2, len(cuda))),
    ]
    label, count = hardware["product"], hardware.get("count", 1)
    if hardware.get("formFactor") == "cpu":
        label += f", {count} thread{'s' * (count > 1)}"
    elif count > 1:
        label = f"{count} × {label}"
    return Contribution({"hardware": label}, terms.all_filter_terms(filters))


def _fallback(run: Stored) -> Contribution:
    """Names for a run whose workload or implementation is unknown: its page's, or else its own."""
    benchmark = run.manifest["spec"].get("sourceNative", {}).get("benchmark", "")
    page = run.extra.get("page", {})
    labels = {
        "implementation": title(run.manifest),
        "operation": benchmark or "unknown operation",
        "workload": "unknown workload",
    }
    labels |= {key: page[key] for key in (*labels, "project", "revision") if key in page}
    names = f"{benchmark} {page.get('operation', '')}"
    return Contribution(
        labels, {*terms.filter_terms("op", names), *terms.words(names), *terms.endings(names)}
    )


def _natural(label: str) -> str:
    """Sorts 2 before 10."""
    return re.sub("[0-9]+", lambda digits: chr(48 + min(len(digits[0]), 9)) + digits[0], label[:60].lower())


def _sort_key(labels: dict[str, str], spec: Json, group: str) -> str:
    """Orders lists by name. Runs that failed come right after the group that they would have joined."""
    names = [_natural(labels[key]) for key in ("operation", "workload", "hardware")]
    conditions = "".join(spec[f"{part}Digest"][7:11] for part in ("workload", "protocol", "environment"))
    return "\t".join([*names, f"{conditions}{primary(spec).value is None:d}{group[:4]}"])


@intact()
def describe(db: Db, run_ids: Iterable[int]) -> None:
    """Write these runs' labels, comparison keys and search terms."""
    cached = lru_cache(maxsize=4096)
    stored, body = cached(partial(load, db)), cached(partial(load_body, db))

    @cached
    def part(digest: str) -> Contribution:
        match found := stored(digest):
            case None:
                return Contribution({}, set())
            case Stored(manifest={"kind": "OperationSpec"}):
                return _operation(found)
            case Stored(manifest={"kind": "ImplementationRevision"}):
                return _implementation(found, body("projects", found.extra.get("project")))
            case Stored(manifest={"kind": "ExecutionEnvironment"}):
                return _environment(found)
        return _workload(found)

    keys: dict[str, str] = {}
    for run_id in run_ids:
        row = checked(db.execute("SELECT * FROM runs WHERE id = ?", [run_id]).fetchone())
        run = load(db, row["digest"])
        assert run is not None
        spec = run.manifest["spec"]
        workload, implementation = stored(spec["workloadDigest"]), stored(spec["implementationDigest"])
        parts = [] if workload and implementation else [_fallback(run)]
        parts += [part(spec[f"{name}Digest"]) for name in ("workload", "implementation", "environment")]
        if workload:
            parts.append(part(workload.manifest["spec"]["operationSpecDigest"]))
            if row["grp"] not in keys:
                keys[row["grp"]] = comparison_key(spec, workload.manifest["spec"])
        labels = {key: label for each in parts for key, label in each.labels.items()}

        code = implementation.manifest["spec"] if implementation else {"projectRevision": {}}
        documented = ("source" in code or "repository" in code["projectRevision"]) and bool(
            artifact_refs(spec)
        )
        evidence = evidence_level(measured_here=row["measured_here"], documented=documented)
        found = terms.all_filter_terms(
            [
                ("source", row["source"]),
                ("status", spec["status"]),
                ("trust", evidence),
                ("implementation", labels["implementation"]),
            ]
        )
        found.update(*(each.terms for each in parts))
        found.update(terms.words(" ".join([*labels.values(), title(run.manifest), row["source"] or ""])))
        sort_key = _sort_key(labels, spec, row["grp"])
        db.execute(
            "UPDATE runs SET comparison_key = ?, documented = ?, sort_key = ?, labels = ?, evidence = ?"
            " WHERE id = ?",
            [keys.get(row["grp"]), documented, sort_key, dumps(labels), evidence, run_id],
        )
        db.execute("INSERT OR REPLACE INTO search (rowid, terms) VALUES (?, ?)", [run_id, " ".join(found)])


def artifact_refs(spec: Json) -> list[tuple[str, Json]]:
    """A run's logs and raw samples, by name."""
    evidence = spec.get("evidence", {})
    refs = [
        ("raw samples", spec.get("timing", {}).get("rawSamples")),
        ("raw samples", evidence.get("rawSamples")),
        ("logs", evidence.get("logs")),
    ]
    return [(name, ref) for index, (name, ref) in enumerate(refs) if ref and (name, ref) not in refs[:index]]
