"""Keeps a dataset's finished workloads on disk until the whole run is done, so that it can resume."""

import hashlib
import platform
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from .._cache import cache_root
from .job import EvalJob
from .messages import Outcome

_ENTRY = TypeAdapter(tuple[str, Outcome])


class Journal:
    def __init__(self, *identity: object) -> None:
        """Runs with another `identity`, or started from another machine, have another journal."""
        name = hashlib.sha256(ascii((platform.node(), *identity)).encode()).hexdigest()[:32]
        self.path: Path = cache_root() / "eval" / f"{name}.jsonl"
        self.path.parent.mkdir(parents=True, exist_ok=True)

    def read(self) -> dict[str, dict[int, Outcome]]:
        """Outcomes by job digest and workload."""
        found: dict[str, dict[int, Outcome]] = {}
        for line in self.path.read_bytes().splitlines() if self.path.exists() else ():
            with suppress(ValidationError):  # a line that a kill cut short
                digest, outcome = _ENTRY.validate_json(line)
                found.setdefault(digest, {})[outcome.index] = outcome
        return found

    def add(self, job: EvalJob, outcome: Outcome) -> None:
        with self.path.open("ab") as file:
            file.write(b"\n" + _ENTRY.dump_json((job.digest, outcome)))

    def discard(self) -> None:
        self.path.unlink(missing_ok=True)
