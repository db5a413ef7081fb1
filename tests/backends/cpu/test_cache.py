"""Compiled code is reused by later processes, and only when it is what they would compile."""

import shutil

import llvmlite
import numba
import pytest

from backends.cpu.workloads import PACKAGE, run_python
from ridgeline.backends.cpu.jit import cache, host
from ridgeline.evaluate.journal import Journal

# Prints the mean of 1 and 3, and how many routines had to be compiled.
MERGE = """
import numba, torch, ridgeline
compiled, cfunc = [], numba.cfunc
numba.cfunc = lambda *arguments, **options: compiled.append(1) or cfunc(*arguments, **options)
ones, lse = torch.ones(1, 1, 16), torch.zeros(1, 1)
print(ridgeline.merge_attention(ones, lse, 3 * ones, lse)[0].mean().item(), len(compiled))
"""


@pytest.fixture
def install(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "site" / "ridgeline", ignore=shutil.ignore_patterns("*.pyc"))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "folder", lambda: tmp_path)
    return tmp_path


def merge(install, folder):
    return run_python("-c", MERGE, package=install, RIDGELINE_CACHE=folder).strip()


def test_a_new_process_reuses_the_code_until_a_shared_source_changes(install, tmp_path):
    assert merge(install, tmp_path / "cache") == "2.0 1"
    assert merge(install, tmp_path / "cache") == "2.0 0"

    softmax = install / "backends" / "cpu" / "attention" / "softmax.py"
    softmax.write_text(
        softmax.read_text().replace("exp2(a - shift), exp2(b", "exp2(a - shift) * 3.0, exp2(b")
    )
    assert merge(install, tmp_path / "cache") == "1.5 1"


def test_a_read_only_install_and_an_unwritable_cache_still_work(install, tmp_path):
    # Permissions don't bind root, but nobody can make a folder inside a file.
    (tmp_path / "file").touch()
    installed = {*install.rglob("*")}
    for path in [install, *installed]:
        path.chmod(0o555)
    try:
        assert merge(install, tmp_path / "file" / "cache") == "2.0 1"
    finally:
        for path in [install, *installed]:
            path.chmod(0o755)
    assert all(path.suffix == ".pyc" or path.is_dir() for path in {*install.rglob("*")} - installed)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (numba, "__version__", "99"),
        (llvmlite, "__version__", "99"),
        (cache.sys, "version", "99"),
        (numba.config, "DEBUGINFO_DEFAULT", 1),
        (host, "CPU_NAME", "another"),
        (host, "FEATURES", host.FEATURES | {"another"}),
    ],
    ids=["numba", "llvmlite", "python", "debugging", "processor", "features"],
)
def test_an_upgrade_or_another_processor_gets_its_own_code(monkeypatch, owner, name, value):
    before = cache._digest()
    monkeypatch.setattr(owner, name, value)
    assert cache._digest() != before


@pytest.mark.parametrize(
    ("module", "matters"),
    [
        ("backends/cpu/sub/a.py", True),
        ("ops/qkv/sub/a.py", True),
        ("ops/qkv/gpu_and_cpu.py", True),
        ("ops/a.py", True),
        ("backends/gpu/sub/a.py", False),
        ("ops/qkv/gpu.py", False),
    ],
)
def test_the_key_follows_every_module_that_a_kernel_could_use(tmp_path, monkeypatch, module, matters):
    monkeypatch.setattr(cache, "PACKAGE", tmp_path)
    (path := tmp_path / module).parent.mkdir(parents=True)
    digests = set()
    for text in ("SIZE = 1", "SIZE = 2"):
        path.write_text(text)
        digests.add(cache._digest())
    assert len(digests) == 1 + matters


def test_one_variable_moves_all_that_is_cached(tmp_path, monkeypatch):
    tables = pytest.importorskip("ridgeline.backends.gpu.tables")

    def folders():
        return [cache.folder().parent, tables.user_folder(), Journal().path.parent]

    monkeypatch.delenv("RIDGELINE_CACHE", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    for variable, below in (
        ("HOME", ".cache/ridgeline"),
        ("XDG_CACHE_HOME", "ridgeline"),
        ("RIDGELINE_CACHE", ""),
    ):
        monkeypatch.setenv(variable, str(tmp_path / variable))
        assert folders() == [tmp_path / variable / below / part for part in ("cpu", "tables", "eval")]


def test_a_user_with_no_home_loads_no_code_from_the_working_folder(monkeypatch):
    for variable in ("RIDGELINE_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    assert cache.folder().is_absolute()


def test_damaged_code_is_never_loaded(folder):
    cache.write("routine", b"machine code")
    assert cache.read("routine") == b"machine code"
    stored = (folder / "routine").read_bytes()
    for at in range(len(stored)):
        for damaged in (stored[:at], stored[:at] + bytes([stored[at] ^ 1]) + stored[at + 1 :]):
            (folder / "routine").write_bytes(damaged)
            assert cache.read("routine") is None


def test_a_failed_write_leaves_nothing_behind(folder):
    (folder / "routine").mkdir()
    cache.write("routine", b"machine code")
    assert [path.name for path in folder.iterdir()] == ["routine"]
