"""Agreement with KernelIndex's own pages, export, examples and schemas."""

import copy
import json
import re
from compression import zstd

import pytest

from index.made_up import RECORDS, manifests_in, needs_records, schemas, sha
from ridgeline.index import digests, documents, manifests

pytestmark = needs_records


def test_the_pages_reproduce_their_printed_digests(index):
    pages = sorted(RECORDS.glob("pages/*.txt"))
    assert index.json("import", *pages)["added"]["runs"] == 5
    for page in pages:
        text = page.read_text()
        run = index.json("show", re.search("^sha256:.*", text, re.MULTILINE)[0])
        assert (run["comparisonKey"], run["rank"], run["evidence"]) == (None, 1, "reported")
        assert run["manifest"] == json.loads(text[text.index("{") : text.rindex("}") + 1])
        assert f"implementation{run['implementation']}\n" in text
        shown = index("show", run["digest"]).stdout
        assert re.search("^SOL .*", text, re.MULTILINE)[0] in shown
        assert " ".join(re.search(r"^([\d.]+)(µs)(mean)", text, re.MULTILINE).groups()) in shown


def test_the_comparison_key_of_the_formats_vector():
    text = (RECORDS / "pages/prefill-6589.txt").read_text()
    spec = json.loads(text[text.index("{") : text.rindex("}") + 1])["run"]["spec"]
    workload = {
        "operationSpecDigest": "sha256:5dc3c29cc182a2c1246b85afa3836c0cd623e08aec14d60069b2931b144c36e7",
        "correctness": {
            "comparator": "sol_execbench_eval",
            "description": re.search("description(.*)", text)[1],
        },
    }
    key = "sha256:8a4500d04ca2cea4fdb94362dc7dcbcd06e9524b6e854e2e9d340e36693e1090"
    assert digests.comparison_key(spec, workload) == key


def test_the_export_reproduces_its_digests_keys_and_records(index):
    path = RECORDS / "flashinfer-bench-export.jsonl.zst"
    with zstd.open(path) as file:
        theirs = [json.loads(line) for line in file.read().splitlines()]
    assert index.json("import", path)["added"]["runs"] == 1937
    ours = index.export()

    def columns(export, table, *names):
        return sorted(
            repr([line["row"][name] for name in names]) for line in export if line["table"] == table
        )

    for table, *names in (
        ("benchmark_runs", "id", "runDigest", "comparisonKey", "primaryValue", "status", "publishedAt"),
        ("record_events", "comparisonKey", "runId", "previousRunId", "cause", "at", "policyVersion"),
        ("operations", "slug", "semanticDigest", "tags"),
        ("sources", "slug", "name", "policy"),
    ):
        assert columns(ours, table, *names) == columns(theirs, table, *names)
    runs = index.runs().values()
    assert len({run["group"] for run in runs}) == len({run["comparisonKey"] for run in runs}) == 1509
    assert (len(index.runs("gpu:B200")), len(index.runs("gpu:GB200"))) == (1844, 93)
    assert index.runs("model:qwen3-30b-a3b").keys() < index.runs("model:qwen3").keys()


def test_the_examples_import_in_any_order(index):
    examples = sorted(RECORDS.glob("examples/*.yaml"))
    assert "unresolved reference" in index.error("import", RECORDS / "examples/benchmark-run.yaml")
    index("import", *examples)
    [run] = index.runs().values()
    assert (run["latencyNs"], run["confidence95"], run["rank"]) == (8120, [8095, 8151], 1)
    assert len({sha(found) for found in manifests_in(index.export())}) == len(examples)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("ambiguous-duration", "median: should be a whole number of nanoseconds"),
        ("bad-digest", "spec.operationSpecDigest"),
        ("duplicate-key", 'line 8: not valid YAML: found duplicate key "name"'),
        ("unknown-field", "spec.popularity: unknown field"),
    ],
)
def test_the_invalid_examples_are_refused(index, name, cause):
    assert cause in index.error("import", RECORDS / f"examples/invalid/{name}.yaml")


def mutations(value):
    """Copies with one value changed, dropped or added."""
    if not isinstance(value, dict | list):
        return
    if isinstance(value, dict):
        yield value | {"Surprise": 1}
        yield from ({key: item for key, item in value.items() if key != gone} for gone in value)
    for key in value if isinstance(value, dict) else range(len(value)):
        for replacement in (
            None,
            True,
            -1,
            1.5,
            2**53,
            "Not a token",
            "a" * 2001,
            [],
            *mutations(value[key]),
        ):
            changed = copy.copy(value)
            changed[key] = replacement
            yield changed


@pytest.mark.parametrize("path", sorted(RECORDS.glob("examples/*.yaml")), ids=lambda path: path.stem)
def test_nothing_that_the_schemas_forbid_is_accepted(path):
    [example] = documents.yaml_values(path.read_text())
    refused = 0
    for changed in mutations(example):
        try:
            manifests.parse(changed)
        except ValueError:
            refused += 1
        else:
            schemas()[example["kind"]].validate(changed)
    assert refused > 50
