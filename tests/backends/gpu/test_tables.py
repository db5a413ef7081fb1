"""Tuning tables: who wins, how far an entry reaches, and what damage does."""

import json
import random
import shutil
import warnings
from pathlib import Path

import pytest

pytest.importorskip("triton")

from ridgeline.backends.gpu import tables
from ridgeline.backends.gpu.device import Gpu
from ridgeline.backends.gpu.matmul.config import ProductConfig, ProductShape
from ridgeline.ops.fp8 import gpu_config as fp8
from ridgeline.ops.mla import gpu_config as mla
from ridgeline.ops.prefill import gpu_config as prefill
from ridgeline.ops.qkv.gpu import CHOOSER
from ridgeline.ops.routing import gpu_config as routing

GPU = Gpu("Test GPU", 80, 108, 166912)
SHAPE = ProductShape(2, 2, 1536, 640)
TUNED = ProductConfig(32, 64, 32, 2, 7)


@pytest.fixture(autouse=True)
def folders(tmp_path, monkeypatch):
    monkeypatch.setenv("RIDGELINE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tables, "SHIPPED", tmp_path / "shipped")
    yield
    tables.forget()


def save(tokens, config, folder=None):
    return tables.save(folder or tables.user_folder(), GPU, [tables.Choice("qkv", SHAPE, (tokens,), config)])


def choose(tokens, gpu=GPU, shape=SHAPE):
    return CHOOSER.choose(gpu, shape, (tokens,))


def test_an_entry_serves_only_its_gpu_its_shape_and_nearby_sizes():
    save(1000, TUNED)
    assert [choose(tokens) == TUNED for tokens in (600, 700, 1000, 1500, 1600)] == [0, 1, 1, 1, 0]
    assert choose(1000, gpu=GPU._replace(name="Another GPU")) != TUNED
    assert choose(1000, shape=SHAPE._replace(depth=641)) != TUNED


def test_the_users_table_comes_before_the_shipped_one():
    save(1000, TUNED._replace(stages=2), tables.SHIPPED)
    assert choose(1000).stages == 2
    save(1000, TUNED)
    assert choose(1000) == TUNED


def test_tuning_again_keeps_the_other_entries():
    save(100, TUNED)
    save(1000, TUNED)
    save(1000, TUNED._replace(warps=8))
    assert (choose(100), choose(1000).warps) == (TUNED, 8)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-9], "line"),
        (lambda text: text.replace('"stages": 7', '"stages": 9'), "checksum"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 1, got 2"),
        (lambda text: "{}", "no 'format'"),
        (lambda text: "[" * 10**6, "recursion|overflow"),
    ],
)
def test_a_damaged_table_is_reported_and_not_used(damage, cause):
    by_rule = choose(1000)
    path = save(1000, TUNED)
    path.write_text(damage(path.read_text()))
    with pytest.warns(UserWarning, match=cause):
        assert choose(1000) == by_rule


def test_random_damage_never_gives_another_configuration():
    by_rule, path, generator = choose(1000), save(1000, TUNED), random.Random(0)
    clean = path.read_bytes()
    for _ in range(300):
        at = generator.randrange(len(clean))
        path.write_bytes(clean[:at] + generator.randbytes(generator.randrange(3)) + clean[at + 1 :])
        tables.forget()
        with warnings.catch_warnings(record=True, action="always") as reports:
            assert choose(1000) == (by_rule if reports else TUNED)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_table_saved_by_an_editor_still_works(encoding):
    path = save(1000, TUNED)
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert choose(1000) == TUNED


@pytest.mark.parametrize(
    ("op", "shape_type"),
    [
        ("prefill", prefill.PrefillShape),
        ("mla", mla.MlaShape),
        ("qkv", ProductShape),
        ("routing", routing.ProductShape),
        ("fp8", fp8.Fp8Shape),
    ],
)
def test_a_table_of_format_1_still_serves(op, shape_type):
    stored = Path(__file__).with_name("stored") / "table-1.json"
    tables.user_folder().mkdir(parents=True)
    shutil.copy(stored, tables.path_in(tables.user_folder(), GPU))
    tables.forget()
    (entry,) = (entry for entry in json.loads(stored.read_text())["entries"] if entry["op"] == op)
    config = tables.CHOOSERS[op].choose(GPU, shape_type(**entry["shape"]), tuple(entry["sizes"]))
    assert entry["config"].items() <= config._asdict().items()
