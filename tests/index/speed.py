"""Times the index on 100,000 made-up runs. Not a test: `PYTHONPATH=src:tests python -m index.speed DB`.

Half of the runs share one group and each sets a record; the other half have a group each.
"""

import json
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from statistics import median
from urllib.request import urlopen

from index.made_up import Submission

RUNS = 100_000
INDEX = [sys.executable, "-m", "ridgeline", "index"]


def milliseconds(call, rounds=5):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1000)
    return median(times)


def command(*arguments):
    subprocess.run([*INDEX, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def fill(db):
    with tempfile.NamedTemporaryFile("w") as file:
        for first in range(0, RUNS, 5000):
            submission = Submission()
            for number in range(first, first + 5000):
                at = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(minutes=number)
                submission.add(
                    10**6 - number,
                    f"kernel-{number % 5000}",
                    tokens=2048 if number % 2 else 4096 + number,
                    gpu="NVIDIA B200" if number else "NVIDIA H100",
                    observedAt=f"{at:%Y-%m-%dT%H:%M:%SZ}",
                )
            print(json.dumps(submission), file=file, flush=True)
        print(f"{milliseconds(lambda: command('import', file.name, '--db', db), 1):8.0f} ms  import")


def main(db):
    if not db.exists():
        fill(db)
    serving = [*INDEX, "serve", "--port", "0", "--db", db]
    with subprocess.Popen(serving, stdout=subprocess.PIPE, text=True) as server:
        try:
            site = server.stdout.readline().split()[4].rstrip(";")
            first, second = json.load(urlopen(f"{site}/api/runs?q=tokens=2048&limit=2"))["runs"]
            for path in (
                "/",
                "/?sort=name&page=2000",
                "/?q=rmsnorm",
                "/?q=gpu:B200",
                "/?q=gpu:B200&page=2000",
                "/?q=gpu:B200&sort=newest&page=2000",
                "/?q=rms+kernel+gpu:B200+dtype:bf16+hidden=4096+language:triton",
                "/?q=rms+kernel+gpu:B200+dtype:bf16+hidden=4096+language:triton&page=2000",
                "/?q=tokens=2048&page=1000",
                "/?q=case:tokens=2048+gpu:B200",
                "/?q=kernel+77",
                "/?q=gpu:H200+tokens=2048",
                "/?q=gpu:H100+tokens=4096",
                "/api/runs?q=gpu:B200&limit=200&page=250",
                f"/groups/{first['group']}",
                f"/groups/{first['group']}?page=1000&history=1000",
                f"/runs/{second['digest']}",
                f"/compare?run={first['digest']}&run={second['digest']}",
            ):
                print(f"{milliseconds(lambda url=site + path: urlopen(url).read()):8.0f} ms  {path[:80]}")
        finally:
            server.terminate()
    pair = first["digest"][7:19], second["digest"][7:19]
    queries = ["--help"], ["runs"], ["runs", "gpu:B200"], ["show", pair[0]], ["compare", *pair]
    for arguments in (*queries, ["runs", "--json"], ["runs", "--limit", str(RUNS)]):
        call = partial(command, *arguments, *["--db", db] * (arguments != ["--help"]))
        print(f"{milliseconds(call, 3):8.0f} ms  {' '.join(arguments)}")
    with tempfile.TemporaryDirectory() as folder:
        for arguments in (["export", "-o", "-"], ["backup", "-o", Path(folder, "backup.db")], ["check"]):
            print(f"{milliseconds(partial(command, *arguments, '--db', db), 1):8.0f} ms  {arguments[0]}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
