"""What earlier releases stored keeps opening, and today's runs still compare with it.

The files in `stored/` are never rewritten. After raising a version, add its file with
`PYTHONPATH=src:tests python -m index.test_stored`.
"""

import json
import re
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import pytest
from compression import zstd

from index.conftest import Index
from index.made_up import Submission, digest, page, trace
from index.test_recording import evaluate, record_suites
from ridgeline.index import corrections, listing, ranking, store
from ridgeline.index.exports import EXPORT_VERSION

STORED = Path(__file__).with_name("stored")
INDEX, EXPORT = STORED / f"index-{store.SCHEMA_VERSION}.db.zst", STORED / f"export-{EXPORT_VERSION}.jsonl.zst"
MACHINE = {
    "hardware": {"product": "Made-up CPU", "architecture": "x86_64", "formFactor": "cpu", "count": 2},
    "system": "Linux",
    "versions": {"torch": "2.11.0"},
}
SUITES = ["prefill", "mla", "qkv", "routing", "fp8"]


def fill(index):
    """Something of every kind."""
    submission, loose = Submission(), Submission()
    kept, old, new, warm = (submission.add(ns, f"k{ns}", day=40 - ns) for ns in (30, 25, 20, 15))
    submission.add(None, "wrong", status="incorrect_numerical")
    loose.add(70, "unknown", tokens=7)
    index.add([submission, trace()])
    index.add(page(loose["runs"][0], digest(loose["runs"][0])))
    evaluate(index, machine=MACHINE)
    record_suites(index, SUITES, MACHINE, wide=False)
    index("retract", warm, "--reason", "The cache was warm", "--actor", "nightly job")
    index("supersede", old, new, "--reason", "Measured again")
    with store.writing(index.db) as db:
        corrections.write_note(db, kept, "attestation", {"kind": "reproduced", "text": "31 ns ± 1"})
        issue = corrections.write_note(db, kept, "issue", {"kind": "other", "text": "Which clocks?"})
        corrections.close_issue(db, issue, "resolved")


def check(index, measured):
    def shown(name):
        [run] = index.runs(f"implementation:{name}")
        return index.json("show", run)

    board = [
        (run["implementation"], run["rank"], run["exclusions"])
        for run in index.json("runs", "op:rmsnorm", "tokens=2048")
    ]
    assert board == [
        ("k20", 1, []),
        ("k30", 2, []),
        ("k25", None, ["SUPERSEDED"]),
        ("k15", None, ["RETRACTED"]),
        ("wrong", None, ["STATUS_INCORRECT_NUMERICAL", "MISSING_PRIMARY_METRIC"]),
    ]
    kept, [retraction], saved = shown("k30"), shown("k15")["corrections"], shown("paged")
    assert (kept["attestations"][0]["text"], kept["issues"][0]["state"]) == ("31 ns ± 1", "resolved")
    assert (retraction["reason"], retraction["actor"]) == ("The cache was warm", "nightly job")
    assert (saved["latencyNs"], saved["comparisonKey"], saved["savedPage"]["rank"]) == (70, None, "4")
    reference = shown("reference")
    assert [(case["medianNs"], case["samples"]) for case in reference["cases"]] == [(8000, 7)] * 2
    assert (reference["rank"], reference["evidence"]) == (2, measured)
    assert index.add(trace())["added"] == {"runs": 0}


def unpack(file, index):
    index.db.write_bytes(zstd.decompress(file.read_bytes()))


@pytest.mark.parametrize("file", sorted(STORED.glob("index-*")), ids=lambda file: file.name)
def test_a_stored_index_opens(index, file):
    unpack(file, index)
    check(index, "verified")


@pytest.mark.parametrize("file", sorted(STORED.glob("export-*")), ids=lambda file: file.name)
def test_a_stored_export_imports(index, file):
    assert index.json("import", file)["skipped"] == {}
    check(index, "reproducible")


def test_the_export_changes_only_with_its_version(index):
    index("import", EXPORT)
    with zstd.open(EXPORT) as file:
        assert index.export() == [json.loads(line) for line in file.read().splitlines()]


def test_the_schema_and_what_is_derived_change_only_with_its_version(index, other):
    def contents(path):
        with closing(sqlite3.connect(path)) as db:
            schema = db.execute(
                "SELECT name, sql FROM sqlite_master WHERE name NOT LIKE 'search!_%' ESCAPE '!'"
            )
            return {
                "schema": sorted((name, re.sub("--.*", "", sql or "").split()) for name, sql in schema),
                "runs": db.execute("SELECT * FROM runs ORDER BY id").fetchall(),
                "terms": [
                    set(terms.split()) for (terms,) in db.execute("SELECT terms FROM search ORDER BY rowid")
                ],
            }

    unpack(INDEX, index)
    before = contents(index.db)
    with store.writing(index.db) as db, store.writing(other.db):
        listing.describe(db, [run for (run,) in db.execute("SELECT id FROM runs").fetchall()])
        for (group,) in db.execute("SELECT DISTINCT grp FROM runs").fetchall():
            ranking.rerank(db, group)
    assert contents(index.db) == before
    assert contents(other.db)["schema"] == before["schema"]


def test_todays_runs_join_the_stored_groups(index):
    """Or a regression gate would break on upgrading. A case's fields, unless None, are its identity."""
    unpack(INDEX, index)
    before = {run["group"] for run in index.json("runs")}
    evaluate(index, machine=MACHINE)
    record_suites(index, SUITES, MACHINE, wide=False)
    assert [run["operation"] for run in index.json("runs") if run["group"] not in before] == []


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fill(fresh := Index(Path(folder, "index.db")))
        if not INDEX.exists():
            INDEX.write_bytes(zstd.compress(fresh.db.read_bytes(), 19))
        if not EXPORT.exists():
            fresh("export", "-o", EXPORT)
