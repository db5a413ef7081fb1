"""Install the wheel away from the checkout, then run a benchmark, an evaluation and the index from it.

Its environment has this Python and only what the wheel asks for, at the versions that `make` pins.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def build(pip: Path, folder: Path) -> Path:
    """Builds from a copy, since a leftover build folder could hide a missing file."""
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    for name in tracked:
        (folder / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / "source" / name)
    subprocess.check_call([pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, folder / "source"])
    (wheel,) = folder.glob("*.whl")
    wanted = {name.removeprefix("src/") for name in tracked if name.startswith("src/")}
    if missing := wanted - set(zipfile.ZipFile(wheel).namelist()):
        sys.exit(f"The wheel lacks {', '.join(sorted(missing))}")
    shutil.rmtree(folder / "source")
    return wheel


def install(folder: Path) -> Path:
    """Returns the `ridgeline` command."""
    venv.create(folder / "environment", symlinks=True, with_pip=True)
    pip, pins = folder / "environment" / "bin" / "pip", folder / "pins.txt"
    lists = (ROOT / f"requirements-{name}.txt" for name in ("bench", "dev"))
    pins.write_text(
        "\n".join(line for path in lists for line in path.read_text().split("\n") if "==" in line)
    )
    options = ["--quiet", "--only-binary=:all:", "--no-compile", "--constraint", str(pins)]
    subprocess.check_call([pip, "install", *options, build(pip, folder)])
    return pip.with_name("ridgeline")


def fetch_runs(command: Path) -> str:
    with subprocess.Popen(
        [command, "index", "serve", "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            address = re.findall(r"http://[\w.:]+", server.stdout.readline())[0]
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                address, timeout=60
            ) as page:
                return page.read().decode()
        finally:
            server.terminate()


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.chdir(folder)
        os.environ.pop("PYTHONPATH", None)
        os.environ["RIDGELINE_DB"] = str(folder / "index.sqlite")
        command = install(folder)
        subprocess.check_call([command, "bench", "qkv", "--case", "1x131", "--device", "cpu"])
        problem = shutil.copytree(ROOT / "examples" / "problems" / "swiglu", folder / "problem")
        subprocess.check_call([command, "eval", problem, "--device", "cpu"])
        page = fetch_runs(command)
        if missing := [run for run in ("qkv", "swiglu") if run not in page]:
            sys.exit(f"The served index doesn't show {' or '.join(missing)}")
    print(f"The wheel works on Python {sys.version.split()[0]}.")


if __name__ == "__main__":
    main()
