import psutil
import pytest


@pytest.fixture(autouse=True)
def _own_folders_and_no_process_left(tmp_path, monkeypatch):
    monkeypatch.delenv("RIDGELINE_CACHE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("RIDGELINE_DB", str(tmp_path / "index.db"))
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # the children share their cores with other tests
    yield
    spawners = [child for child in psutil.Process().children() if _is_spawner(child)]
    assert not [process for spawner in spawners for process in spawner.children()]


def _is_spawner(process):
    try:
        return "spawner import serve" in " ".join(process.cmdline())
    except psutil.Error:
        return False
