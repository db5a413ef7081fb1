"""What earlier releases stored keeps opening, and today's runs still compare with it.

The files in `stored/` are never rewritten. After raising a version, add its file with
`PYTHONPATH=src:tests python -m index.test_stored`.
"""

import json
import re
import sqlite3
import tempfile
from compression import zstd
from contextlib import closing
from pathlib import Path

import pytest

from index.conftest import Index
from index.made_up import Submission, digest, page, trace
from index.test_recording import evaluate, record_suites
from index.test_store import sql
from ridgeline.index import corrections, repair, schema, store
from ridgeline.index.formats.export_reader import EXPORT_VERSION

STORED = Path(__file__).with_name("stored")
INDEX, EXPORT = (
    STORED / f"index-{schema.SCHEMA_VERSION}.db.zst",
    STORED / f"export-{EXPORT_VERSION}.jsonl.zst",
)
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
    loose.add(80, "unknown", tokens=7)
    index.add(page(loose["runs"][1], banner="Superseded").replace("Paged", "Replaced"))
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
    assert all(run["exclusions"] == ["SUPERSEDED"] for run in index.json("runs", "implementation:replaced"))
    assert index.add(trace())["added"] == {"runs": 0}
    index("check")


def unpack(file, index):
    index.db.write_bytes(zstd.decompress(file.read_bytes()))


def exported(file):
    """Without the first line, which has the version."""
    return [json.loads(line) for line in zstd.decompress(file.read_bytes()).splitlines()[1:]]


every_index = pytest.mark.parametrize("file", sorted(STORED.glob("index-*")), ids=lambda file: file.name)
every_export = pytest.mark.parametrize("file", sorted(STORED.glob("export-*")), ids=lambda file: file.name)


@every_index
def test_a_stored_index_opens(index, file):
    unpack(file, index)
    check(index, "verified")


def test_version_1_is_upgraded_with_nothing_changed(index, other):
    unpack(STORED / "index-1.db.zst", index)
    before = sql(index, "SELECT * FROM runs")
    assert "Set aside" not in index("runs").stderr
    assert index.export()[1:] == exported(STORED / "export-1.jsonl.zst")
    assert [row[:-1] for row in sql(index, "SELECT * FROM runs")] == before
    other.add(trace())
    for query in ("SELECT name FROM sqlite_master ORDER BY 1", "PRAGMA user_version"):
        assert sql(index, query) == sql(other, query)


def test_an_upgrade_mends_what_version_1_derived_wrongly(index):
    unpack(STORED / "index-1.db.zst", index)
    sql(index, "UPDATE runs SET rank = rank + 1, labels = replace(labels, 'k20', 'k21')")
    sql(index, """INSERT INTO sources VALUES ('board', '{"name":"board"}')""")
    check(index, "verified")
    assert sql(index, "SELECT slug FROM sources") == [("ridgeline",)]


def dump(index):
    with closing(sqlite3.connect(index.db)) as db:
        db.text_factory = lambda data: data.decode(errors="replace")
        return list(db.iterdump()), db.execute("PRAGMA user_version").fetchone()


def test_an_upgrade_keeps_version_1_beside_it_once(index):
    unpack(STORED / "index-1.db.zst", index)
    index.db.chmod(0o600)
    before, kept = dump(index), Index(index.db.with_name("index.db.v1-1"))
    assert f"kept as {kept.db}" in index("retract", "0" * 12, "--reason", "no such run", code=2).stderr
    assert index("runs").stderr == ""
    assert set(index.db.parent.iterdir()) == {index.db, kept.db}
    assert (dump(kept), kept.db.stat().st_mode & 0o777) == (before, 0o600)
    assert "would destroy" in index.error("backup", "-o", kept.db)


def test_checking_and_copying_leave_version_1_as_it_is(index, other):
    unpack(STORED / "index-1.db.zst", index)
    before = index.db.read_bytes()
    for args in (["check"], ["export", "-o", "-"], ["backup", "-o", other.db], ["backup", "-o", other.db]):
        index(*args)
    assert (index.db.read_bytes(), set(index.db.parent.iterdir())) == (before, {index.db, other.db})
    assert dump(other) == dump(index)


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        ("manifests SET body = replace(body, 'passed', 'pasted') WHERE digest = {k20}", 1),
        ("manifests SET extra = CAST(x'ff' AS TEXT) WHERE digest = {k20}", 1),
        ("runs SET published = 'x' WHERE digest = {k20}", 1),
        ("notes SET body = replace(body, 'text', 'tdxt')", 0),
        ("projects SET body = replace(body, 'spec', 'spek')", 0),
        ("sources SET body = substr(body, 2)", 0),
        ("artifacts SET body = replace(body, '8000', '8001')", 0),
        ("corrections SET at = 'x' WHERE action = 'retract'", 0),
    ],
)
def test_an_upgrade_sets_damaged_records_aside_and_keeps_the_rest(index, other, damage, lost):
    unpack(STORED / "index-1.db.zst", index)
    [(runs,)] = sql(index, "SELECT count(*) FROM runs")
    sql(
        index, "UPDATE " + damage.format(k20="(SELECT successor FROM corrections WHERE action = 'supersede')")
    )
    before = dump(index)
    assert "is damaged" in index.error("check")
    for command in ("export", "backup"):
        copy = index.db.with_name(command)
        assert "is damaged" in index(command, "-o", copy).stderr
        assert "ridgeline index rebuild" in index.error(command, "-o", copy)  # which may hold more
    assert dump(index) == before

    assert "is damaged" in index("runs").stderr
    assert dump(Index(index.db.with_name("index.db.v1-1"))) == before
    assert f"is sound: {runs - lost} runs" in index("check").stdout
    assert index.json("runs", "implementation:k25")[0]["exclusions"] == ["SUPERSEDED"]
    other("restore", copy)
    assert other.export() == index.export()


def test_an_earlier_index_is_left_as_it_was_if_read_only_or_restored_from(index, other, monkeypatch):
    unpack(STORED / "index-1.db.zst", index)
    before = index.db.read_bytes()
    other("restore", index.db)
    check(other, "verified")
    monkeypatch.setattr(store, "is_read_only", lambda path: path == index.db)
    assert (index.runs(), index.export()) == (other.runs(), other.export())
    assert index.db.read_bytes() == before


@every_export
def test_a_stored_export_imports(index, file):
    assert index.json("import", file)["skipped"].keys() <= {"verifications"}
    check(index, "reproducible")


def test_the_export_changes_only_with_its_version(index):
    index("import", EXPORT)
    assert index.export()[1:] == exported(EXPORT)


def test_the_schema_and_what_is_derived_change_only_with_its_version(index, other):
    def contents(path):
        with closing(sqlite3.connect(path)) as db:
            tables = db.execute(
                "SELECT name, sql FROM sqlite_master WHERE name NOT LIKE 'search!_%' ESCAPE '!'"
            )
            return {
                "schema": sorted((name, re.sub("--.*", "", text or "").split()) for name, text in tables),
                "runs": db.execute("SELECT * FROM runs ORDER BY id").fetchall(),
                "terms": [
                    set(terms.split()) for (terms,) in db.execute("SELECT terms FROM search ORDER BY rowid")
                ],
            }

    unpack(INDEX, index)
    before = contents(index.db)
    with store.writing(index.db) as db, store.writing(other.db):
        repair.rebuild(db)
    assert contents(index.db) == before
    assert contents(other.db)["schema"] == before["schema"]


@every_index
def test_todays_runs_join_the_stored_groups(index, file):
    """Or a regression gate would break on upgrading. A case's fields, unless None, are its identity."""
    unpack(file, index)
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
