"""Ranks, ties, evidence, records and corrections."""

import random

import pytest

from index.made_up import Submission, lines, page, protocol, sha, trace
from ridgeline.index import corrections, groups, ingest, lookup, store
from ridgeline.index.formats import readers
from ridgeline.index.ranking import Ranked, tie_sets

NATIVE = {"sourceNative": {"source": "board", "metrics": {"sol_score": 1}}}
LOGS = {"evidence": {"logs": {"uri": "https://example.invalid/log", "digest": sha("log")}}}


def ranks(index, submission, digests):
    index.add(submission)
    runs = index.runs()
    return [runs[digest]["rank"] for digest in digests]


def history(index, digest, **paging):
    with store.reading(index.db) as db:
        events = groups.history(db, lookup.find_run(db, digest)["grp"], **paging)["events"]
    return [
        (event["cause"], event["run"]["digest"], event["previous"], event["improvement"]) for event in events
    ]


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([(10, None), (10, None), (11, None)], [1, 1, 2]),
        ([(10, (9, 11)), (12, (11, 13))], [1, 1]),  # touching
        ([(10, (9, 11)), (12, (11, 14)), (14, (13, 15))], [1, 1, 2]),  # ties don't chain
        ([(10, (9, 20)), (12, None)], [1, 2]),
        ([(10, (9, 12)), (12, (11, 13)), (12, None)], [1, 2, 2]),  # equal values are never parted
    ],
)
def test_ties(index, runs, expected):
    submission = Submission()
    digests = [submission.add(ns, f"k{number}", interval=ends) for number, (ns, ends) in enumerate(runs)]
    assert ranks(index, submission, digests) == expected


def test_tie_sets_follow_the_rule_as_written():
    rng = random.Random(0)
    for _ in range(300):
        values = sorted(rng.sample(range(30), 8))
        entries = [
            Ranked(str(value), value, value - rng.randrange(5), value + rng.randrange(5)) for value in values
        ]
        expected = []
        for entry in entries:
            if expected and all(entry.low <= each.high and each.low <= entry.high for each in expected[-1]):
                expected[-1].append(entry)
            else:
                expected.append([entry])
        found = tie_sets(rng.sample(entries, 8), intervals=True)
        assert [sorted(tied, key=lambda entry: entry.value) for tied in found] == expected


def test_one_source_native_member_stops_intervals_tying(index):
    submission = Submission()
    digests = [submission.add(10, interval=(5, 20)), submission.add(11, interval=(5, 20))]
    assert ranks(index, submission, digests) == [1, 1]
    assert ranks(index, submission, [*digests, submission.add(50, **NATIVE)]) == [1, 2, 3]


def test_ties_are_listed_by_evidence_then_newest(index):
    submission = Submission()
    old, new, documented = submission.add(10, day=2), submission.add(10, day=3), submission.add(10, **LOGS)
    index.add(submission)
    runs = index.runs()
    assert list(runs) == [documented, new, old]
    assert [run["evidence"] for run in runs.values()] == ["reproducible", "reported", "reported"]


def test_only_like_is_ranked_with_like(index):
    submission = Submission()
    mean = {"primaryStatistic": "mean", "latencyNs": {"mean": 60, "median": 1}}
    power = [{"metric": "power", "unit": "watts", "statistic": "mean", "value": 0.5}]
    digests = [
        submission.add(10),
        submission.add(20, tokens=1),
        submission.add(30, gpu="NVIDIA H100"),
        submission.add(40, timer="clock"),
        submission.add(None, timing=mean),
        submission.add(None, measurements=power),
        submission.add(1, status="incorrect_numerical"),
        submission.add(None, status="timeout"),
    ]
    assert ranks(index, submission, digests) == [1, 1, 1, 1, 1, 1, None, None]
    runs = index.runs()
    assert [runs[digest]["latencyNs"] for digest in digests[4:6]] == [60, None]
    assert runs[digests[-1]]["exclusions"] == ["STATUS_TIMEOUT", "MISSING_PRIMARY_METRIC"]


def test_an_unpublished_run_ranks_once_it_is_published(index, other):
    digest = (submission := Submission()).add(10)
    index.add(submission)
    export = index.export()
    other.add(lines(line | {"row": line["row"] | {"publishedAt": None}} for line in export))
    assert other.runs()[digest]["exclusions"] == ["UNPUBLISHED"]
    other.add(lines(export))
    assert other.runs()[digest]["rank"] == 1


def measure_here(index, submission):
    with store.writing(index.db) as db:
        ingest.ingest(db, readers.read([index.file(submission)]), measured_here=True)


def test_only_an_agreeing_rerun_here_verifies_an_imported_run(index):
    imported = Submission()
    honest, boastful, unrelated = imported.add(1000), imported.add(500), imported.add(1000, "plain")
    index.add(imported)
    levels = []
    for day in (2, 3):
        rerun = (here := Submission()).add(1020, day=day)
        measure_here(index, here)
        runs = index.runs()
        levels.append([runs[digest]["evidence"] for digest in (rerun, honest, boastful, unrelated)])
    assert levels == [["verified", level, "reported", "reported"] for level in ("verified", "replicated")]
    assert list(index.runs("trust:replicated")) == [honest]


def test_records_follow_observation_not_import_order(index):
    digests = {}
    for day, ns in [(4, 40), (2, 120), (1, 100), (3, 50), (5, 40)]:
        digests[day] = (submission := Submission()).add(ns, day=day)
        index.add(submission)
    assert history(index, digests[1]) == [
        ("new_run", digests[4], digests[3], pytest.approx(0.2)),
        ("new_run", digests[3], digests[1], 0.5),
        ("new_run", digests[1], None, None),
    ]
    index("retract", digests[3], "--reason", "warm cache")
    events = history(index, digests[1])
    assert events[0] == ("retraction", digests[4], digests[3], None)
    assert [history(index, digests[1], page=number, size=1)[0] for number in (1, 2, 3)] == events


def test_retracting_and_superseding_keep_the_run_readable(index):
    submission = Submission()
    first, second, third = (submission.add(ns) for ns in (10, 20, 30))
    index.add(submission)
    index("retract", first[7:19], "--reason", "skipped the last row", "--actor", "CI")
    index("supersede", second, third, "--reason", "clocks were boosted")
    assert [(run["rank"], run["exclusions"]) for run in map(index.runs().get, (first, second, third))] == [
        (None, ["RETRACTED"]),
        (None, ["SUPERSEDED"]),
        (1, []),
    ]
    assert "(CI): skipped the last row" in index("show", first).stdout
    assert f"Superseded by {third[7:19]}" in index("show", second).stdout
    assert "clocks were boosted" in index("show", third).stdout

    assert "already retracted" in index.error("retract", first, "--reason", "again")
    assert "reason" in index.error("retract", third, "--reason", " ")
    assert "already supersedes" in index.error("supersede", first, third, "--reason", "x")
    assert "itself superseded" in index.error("supersede", third, second, "--reason", "x")
    assert "itself" in index.error("supersede", third, third, "--reason", "x")


@pytest.mark.parametrize(
    ("correction", "cause"),
    [
        ({"ns": 5, "tokens": 1}, "another workload (rmsnorm, tokens=1 against rmsnorm, tokens=2048)"),
        ({"ns": 5, "gpu": "NVIDIA H100"}, "ran on NVIDIA H100, not NVIDIA B200"),
        ({"ns": None, "status": "timeout"}, "no ranked result (timeout)"),
        ({"ns": 5, "status": "incorrect_numerical"}, "no ranked result (incorrect numerical)"),
    ],
)
def test_only_a_result_for_the_same_question_supersedes_a_run(index, correction, cause):
    submission = Submission()
    old, unfit, fit = (
        submission.add(10),
        submission.add(**correction),
        submission.add(12, "fixed", timer="clock"),
    )
    index.add([submission, trace()])
    [another_operation] = index.runs("mine")
    assert cause in index.error("supersede", old, unfit, "--reason", "x")
    assert "another workload" in index.error("supersede", old, another_operation, "--reason", "x")
    index("supersede", old, fit, "--reason", "x")


def test_a_permanent_change_needs_the_digest_as_lists_print_it(index):
    submission = Submission()
    old, new = submission.add(10), submission.add(20)
    index.add(submission)
    for args in (
        ["retract", old[7]],
        ["retract", old[:18]],
        ["supersede", old[7:18], new],
        ["supersede", old, new[7:18]],
    ):
        assert "needs 12 digits" in index.error(*args, "--reason", "x")
    with pytest.raises(ValueError, match="needs 12 digits"), store.writing(index.db) as db:
        corrections.write_note(db, old[7:18], "issue", {"kind": "other", "text": "?"})
    index("retract", index.runs()[old]["id"], "--reason", "x")


@pytest.mark.parametrize("name", ["backup.jsonl.zst", "backup.json"])
def test_an_export_restores_everything(index, other, name):
    submission = Submission()
    first, second, third = (submission.add(10 * day, day=day) for day in (1, 2, 3))
    index.add(submission)
    (paged := Submission()).add(5, "elsewhere", tokens=3)
    index.add(page(paged["runs"][0]))
    index.add(protocol("unused"))
    index("retract", first, "--reason", "one\ntwo\u2028three")
    index("supersede", second, third, "--reason", "boosted", "--actor", "CI")
    with store.writing(index.db) as db:
        corrections.write_note(db, third, "attestation", {"kind": "reproduced", "text": "é", "latencyNs": 31})
        issue = corrections.write_note(db, third, "issue", {"kind": "other", "text": "?"})
        corrections.close_issue(db, issue, "dismissed")

    index("export", "-o", backup := index.db.with_name(name))
    added = other.json("import", backup)["added"]
    assert [added[noun] for noun in ("runs", "retractions", "supersessions", "notes")] == [4, 1, 1, 2]
    assert other.export() == index.export()
    assert other.json("runs") == index.json("runs")
    assert history(other, third) == history(index, third)
    for digest in index.runs():
        assert other.json("show", digest) == index.json("show", digest)
    assert other.json("import", backup)["added"] == {"runs": 0}


def test_a_file_cannot_retract_a_run_measured_here(index, other):
    digest = (submission := Submission()).add(10)
    measure_here(index, submission)
    other.add(lines(index.export()))
    assert other.runs()[digest]["evidence"] == "reported"
    other("retract", digest, "--reason", "a rival's")
    assert index.add(lines(other.export()))["skipped"] == {"retractions of runs measured here": 1}
    assert index.runs()[digest]["rank"] == 1
