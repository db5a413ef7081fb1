"""Reading files: every container, as people save them, damaged, and too large."""

import bz2
import gzip
import io
import json
import lzma
import os
import random
import struct
import subprocess
import tarfile
import tracemalloc
from compression import zstd
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from index import made_up
from index.made_up import Submission, digest, lines, manifest, page, sha, trace
from ridgeline.bench import results
from ridgeline.index import documents
from ridgeline.index.formats import readers, text_file


@pytest.fixture
def submission():
    result = Submission()
    result.add(8000, title="Fusé")
    return result


def as_yaml(*values):
    YAML(typ="safe", pure=True).dump_all(json.loads(json.dumps(values)), text := io.StringIO())
    return text.getvalue()


def test_a_submission_gets_the_formats_digest_and_key_once(index, submission):
    assert index.add(submission)["added"]["runs"] == 1
    before = index.export()
    again = index.add(submission)
    assert (again["added"], again["present"]["runs"], index.export()) == ({"runs": 0}, 1, before)

    spec = submission["runs"][0]["run"]["spec"]
    key = {"v": 1, "operation": made_up.OPERATION_DIGEST, "metric": "latency:median:ns"}
    key |= {part: spec[f"{part}Digest"] for part in ("workload", "protocol", "environment")}
    key["correctness"] = sha({"correctness": made_up.workload()["spec"]["correctness"]})
    assert index.runs()[digest(submission["runs"][0])]["comparisonKey"] == sha(key)


def bare(submission):
    parts = [*submission["runs"][0].values(), submission["implementations"][0]["manifest"]]
    return [*parts, *submission["workloads"], *submission["operations"]]


SPELLINGS = {
    "indented": lambda value: json.dumps(value, indent=2, ensure_ascii=False),
    "bom and crlf": lambda value: (
        "\ufeff\r\n" + json.dumps(value, indent=1).replace("\n", "\r\n") + "\r\n\r\n"
    ),
    "utf-16": lambda value: json.dumps(value, ensure_ascii=False).encode("utf-16"),
    "yaml": as_yaml,
    "yaml, times unquoted": lambda value: as_yaml(value).replace(
        "'2026-03-01T12:00:00Z'", "2026-03-01T12:00:00Z"
    ),
    "yaml documents": lambda value: as_yaml(*bare(value)),
    "yaml in flow style": lambda value: json.dumps(value).replace('"projects"', "projects"),
    "json lines": lambda value: lines(bare(value)),
    "json array": lambda value: json.dumps(bare(value)),
    "zstandard frames": lambda value: b"".join(zstd.compress(lines([each]).encode()) for each in bare(value)),
    "zstandard, as pzstd writes it": lambda value: b"".join(
        struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame
        for frame in (zstd.compress(lines([each]).encode()) for each in bare(value))
    ),
    "gzip members": lambda value: b"".join(gzip.compress(lines([each]).encode()) for each in bare(value)),
    "xz": lambda value: lzma.compress(json.dumps(value).encode()),
    "bzip2": lambda value: bz2.compress(json.dumps(value).encode()),
    "json lines joined, each with a bom": lambda value: "".join(
        f"\ufeff{part}" for part in ["", *(lines([each]) for each in bare(value))]
    ),
    "json joined without line ends": lambda value: "".join(
        f"\ufeff{json.dumps(each)}" for each in bare(value)
    ),
    "yaml joined, each with a bom": lambda value: "".join(
        f"\ufeff---\n{as_yaml(each)}" for each in bare(value)
    ),
    "duration": lambda value: json.dumps(value).replace("8000", '"0.008 ms"'),
    "whole float": lambda value: json.dumps(value).replace("8000", "8.0e3"),
    "unsorted support": lambda value: json.dumps(value).replace('["bf16"]', '["bf16", "bf16"]'),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_give_the_same_run(index, submission, spelling):
    index.add(SPELLINGS[spelling](submission))
    run = index.runs()[digest(submission["runs"][0])]
    assert (run["latencyNs"], run["implementation"], run["rank"]) == (8000, "Fusé", 1)


def test_a_page_joins_its_group_and_gets_its_key_when_the_workload_arrives(index, submission):
    slower = submission.add(9000, "plain")
    faster = digest(triple := submission["runs"].pop(0))
    index.add(page(triple).replace("\n", "\r\n"))
    run = index.runs()[faster]
    assert (run["comparisonKey"], run["implementation"], run["operation"]) == (None, "Paged", "Norm")
    assert "gave rank 4" in index("show", faster).stdout

    index.add(submission)
    runs = index.runs("tokens=2048")
    assert (runs[faster]["rank"], runs[slower]["rank"]) == (1, 2)
    assert runs[faster]["comparisonKey"] == runs[slower]["comparisonKey"] is not None
    assert "comparisonKey mismatch" in index.refuses(page(triple, key="sha256:0123456789"))


def test_a_page_may_be_indented_with_no_break_spaces(index, submission):
    triple = submission["runs"][0]
    index.add(page(triple).replace("  ", "\xa0 ").replace('": ', '":\xa0'))
    assert list(index.runs()) == [digest(triple)]


def test_a_page_may_start_with_a_link_but_not_hold_another(index, submission):
    text = page(submission["runs"][0])
    assert "several pages" in index.refuses(text + text)
    assert index.add(f"[Skip to content](#main)\n{text}")["added"]["runs"] == 1


def test_a_page_that_was_edited_or_lacks_its_manifest_is_refused(index, submission):
    text = page(submission["runs"][0])
    assert "digest mismatch" in index.refuses(text.replace('"median": 8000', '"median": 800'))
    assert "Show manifest" in index.refuses(text[: text.index("{")])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"timer": "events"', '"timer": "clock"', "protocolDigest mismatch"),
        ("NVIDIA B200", "NVIDIA H100", "environmentDigest mismatch"),
        ('"tokens": 2048', '"tokens": 1', "unresolved reference: no workload"),
        ('"projectSlug": "kernels"', '"projectSlug": "nobody"', "no project 'nobody'"),
        (', "timing": {"primaryStatistic": "median", "latencyNs": {"median": 8000}}', "", "needs a primary"),
        ("8000", "null", "latencyNs.median: Input should be a valid integer, got null"),
        ("8000", "NaN", "latencyNs.median"),
        ("8000", '8000, "median": 1', "duplicate key 'median'"),
        ('"status"', '"verified": true, "status"', "spec.verified: unknown field"),
        ("2026-03-01", "2026-02-30", "observedAt"),
        ("https://example", "javascript://example", "should be an https URL"),
        ("v1alpha1", "v2", "apiVersion"),
        ('"runs"', '"rnus"', "rnus[0]: unknown field"),
        ("Fus", r"\ud800", "metadata.title"),
    ],
)
def test_a_bad_file_is_named_and_undoes_the_whole_import(index, submission, old, new, cause):
    good = index.file(trace(), "good")
    error = index.error("import", good, index.file(json.dumps(submission).replace(old, new), "bad.json"))
    assert "bad.json" in error
    assert cause in error
    assert index.runs() == {}


def test_an_operations_slug_cannot_be_reused(index, submission):
    index.add(submission)
    assert "already names another operation" in index.refuses(made_up.operation(hidden=8))


def test_serving_records_are_skipped_and_counted(index, submission):
    serving = manifest("ServingRun", "chat", {})
    export = lines([{"table": "serving_runs", "row": {}}] * 2)
    paths = index.file(submission | {"servingRuns": [{"run": serving}]}), index.file(export, "export")
    output = index("import", *paths, index.file(serving, "bare")).stdout
    assert output.startswith("Added 1 run, 1 project")
    assert "Skipped 4 serving runs." in output


def test_traces_rank_by_workload_and_hardware(index):
    under_limit = trace(0.0001, solution="idle")
    under_limit["evaluation"]["correctness"]["extra"] = {"under_limit": True}
    traces = [
        trace(),
        trace(0.02, solution="slow"),
        trace(solution="wrong", status="REWARD_HACK"),
        trace(solution="interpreted", hardware="Triton interpreter on a CPU"),
        under_limit,
        trace(0.5, solution="larger", axes={"M": 8}),
        trace(0.5, solution="other data", inputs={"x": {"type": "safetensors", "path": "/home/someone/x"}}),
        trace(0.5, solution="other gpu", hardware="NVIDIA_B200"),
        trace() | {"solution": None, "evaluation": None},
    ]
    assert index.add(lines(traces))["skipped"] == {"workloads without a result": 1}
    assert {run["implementation"]: (run["rank"], run["latencyNs"]) for run in index.runs().values()} == {
        "mine": (1, 12346),
        "slow": (2, 20000),
        **dict.fromkeys(["wrong", "interpreted", "idle"], (None, None)),
        **dict.fromkeys(["larger", "other data", "other gpu"], (1, 500000)),
    }
    assert len(index.runs("M=7", "gpu:H100", "status:passed")) == 3
    assert "someone" not in str(index.export())
    assert "tolerance.max_atol" in index.refuses(trace(tolerance={"max_atol": "n/a"}))
    assert "line 2: evaluation.status" in index.refuses(lines([trace(), trace(status="FINE")]))


@pytest.mark.parametrize(
    ("column", "value"),
    [("runDigest", sha(1)), ("comparisonKey", sha(1)), ("primaryValue", 1), ("workloadId", "gone")],
)
def test_an_exports_claims_are_checked(index, other, submission, column, value):
    index.add(submission)
    export = index.export()
    next(line for line in export if line["table"] == "benchmark_runs")["row"][column] = value
    error = other.refuses(lines(export))
    assert f"{column} mismatch" in error or "no row gone in workloads" in error
    assert other.runs() == {}


def test_a_file_cannot_award_itself_evidence(index, other, submission):
    index.add(submission)
    claims = {"reproducedByKernelindex": True, "independentReplicationCount": 5, "measured_here": 1}
    other.add(lines(line | {"row": line["row"] | claims} for line in index.export()))
    assert [run["evidence"] for run in other.runs().values()] == ["reported"]


def test_a_cut_export_is_refused(index, other, submission):
    index.add(submission)
    text = lines(export := index.export())
    assert "cut short" in other.refuses(lines(export[:-2]))
    assert "cut short" in other.refuses(zstd.compress(text.encode())[:-5])


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}x]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("# nothing\n", "only comments"),
        (b"SQLite format 3\0\x10", "ridgeline index restore"),
        (b"PK\x03\x04\x14", "unpack it"),
        (gzip.compress(tarfile.TarInfo("run.json").tobuf(), mtime=0), "unpack it"),
        (gzip.compress(b"{}", mtime=0)[:-3], "gzip data is cut short"),
        (gzip.compress(b"{}", mtime=0)[:-8] + bytes(8), "damaged gzip data"),
        (zstd.compress(b"{}") + b"not a frame", "damaged Zstandard data"),
        ("<!doctype html><p>Sign in", "not a run's page"),
        ('// mine\n{"runs": []}', "starts with a comment"),
        ("hello", "not a manifest, submission"),
        ('{"runs": [\n1,,]}', "line 2, column 3: not valid JSON"),
        (b"title: caf\xe9 noir", "not UTF-8 text at byte 10"),
        ("[" * 33 + "]" * 33, "more than 32 levels"),
        ("[" * 100_000, "more than 32 levels"),
        ("- " * 10_000, "more than 32 levels"),
        ("a: &a [*a]", "more than 32 levels"),
        (LAUGHS, "once aliases are expanded"),
        (f"a: &a {'x' * 10**5}\nb: [{'*a, ' * 700}]", "once aliases are expanded"),
        ("a: &a {b: 1}\nc: {<<: *a}", "merge key"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: " + "b" * 2**22, "at most 4 MiB"),
        (manifest("SoftwareProject", "big", {"name": "big"}, authors=[{"name": "a" * 200}] * 5000), "1 MiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_read_says_why(index, content, cause):
    assert cause in index.refuses(content)
    assert not index.db.exists()


def test_size_limits_apply_after_decompression(index, monkeypatch):
    monkeypatch.setattr(text_file, "MAX_FILE_BYTES", 2**20)
    monkeypatch.setattr(documents, "MAX_DOCUMENT_CHARS", 1000)
    assert "once decompressed" in index.refuses(zstd.compress(b" " * 2**21))
    assert "larger than" in index.refuses(b" " * 2**21)
    assert "line 2: a JSON document may be at most" in index.refuses(lines([trace(), [0] * 1000]))
    assert index.add(lines(trace(solution=f"s{number}") for number in range(9)))["added"]["runs"] == 9


def test_an_export_may_be_one_array(index, other, submission):
    index.add(submission)
    other.add(index.export())
    assert other.runs() == index.runs()


def test_exports_may_be_joined_with_other_files(index, other, submission):
    index.add(submission)
    export = lines(index.export())
    assert other.add(lines([trace(1)]) + export + export + lines([trace(2)]))["added"]["runs"] == 3


@pytest.mark.parametrize("reader", ["import", "bench --load"])
@pytest.mark.parametrize("form", ["plain", "compressed", "piped"])
def test_a_huge_file_is_refused_in_little_memory(index, monkeypatch, request, form, reader):
    monkeypatch.setattr(text_file, "MAX_FILE_BYTES", limit := 32 * 2**20)
    monkeypatch.setattr(results, "MAX_FILE_BYTES", limit)
    path = index.file(zstd.compress(b" " * (limit + 1)))
    if form != "compressed":
        os.truncate(path := index.file(""), limit + 1)
    if form == "piped":
        request.addfinalizer((cat := subprocess.Popen(["cat", path], stdout=subprocess.PIPE)).communicate)
        path = Path(f"/dev/fd/{cat.stdout.fileno()}")
    tracemalloc.start()
    request.addfinalizer(tracemalloc.stop)
    with pytest.raises(ValueError, match="larger than 32 MiB"):
        readers.read([path]) if reader == "import" else results.BenchRun.load(path)
    assert tracemalloc.get_traced_memory()[1] < limit / 4


def damaged(data, rng):
    at = rng.randrange(len(data))
    filler = rng.choice([b"", b"0", b"-", b"null", b"[", b'"', b"\n", b": ", bytes([rng.randrange(256)])])
    return data[:at] + filler + data[at + rng.choice([0, 1, 1, 8, len(data)]) :]


def retyped(value, rng):
    """With one value, somewhere inside, of another type."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.15:
        return rng.choice([None, [], {}, [[]], {"a": 1}, "", "x", -1, 1e308, 10**30, True])
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed = value.copy()
    changed[key] = retyped(value[key], rng)
    return changed


def retyped_row(rows, rng):
    chosen = rng.choice(rows)
    return [retyped(row, rng) if row is chosen else row for row in rows]


@pytest.mark.parametrize("form", ["submission", "yaml", "page", "export", "compressed", "trace"])
def test_damage_is_refused_in_one_line_or_changes_nothing_unseen(index, other, submission, form):
    other.add(submission)
    other("retract", original := digest(submission["runs"][0]), "--reason", "why")
    rows = {"submission": [submission], "export": other.export(), "trace": [trace()]}
    texts = {"yaml": as_yaml(submission), "page": page(submission["runs"][0])}
    data = (texts.get(form) or lines(rows.get(form, rows["export"]))).encode()
    data = zstd.compress(data) if form == "compressed" else data
    rng = random.Random(form)
    for attempt in range(50):
        content = lines(retyped_row(rows[form], rng)) if form in rows and attempt % 2 else damaged(data, rng)
        result = index("import", index.file(content), code=None)
        assert (result.exit_code, result.stderr.count("\n")) in ((0, 0), (2, 1))
    if form in ("page", "export", "compressed"):  # these state their digests
        assert index.runs().keys() <= {original}
