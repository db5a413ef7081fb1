"""A problem, a solution and the options: all that an evaluation needs, on this machine or another."""

import hashlib
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from . import files
from .sol_format import Config, Definition, SafetensorsInput, Solution, Workload

SOLUTION_FILES = ("solution.json", "solution.py")


@dataclass(frozen=True)
class Options:
    device: str | None = None
    official: bool = False
    timeout_s: float = 600
    compile_timeout_s: float = 120
    memory_limit_gib: float | None = None
    lock_clocks: bool = False
    keep_staging: bool = False


@dataclass(frozen=True)
class Overrides:
    """Files to read in place of the problem folder's."""

    definition: Path | None = None
    workload: Path | None = None
    solution: Path | None = None
    config: Path | None = None


@dataclass
class EvalJob:
    definition: Definition
    workloads: list[Workload]
    solution: Solution
    config: Config
    options: Options
    folders: list[Path]  # where safetensors files may be
    sources: list[Path] = field(default_factory=list)  # the files that the user wrote
    tensors: list[Path] = field(default_factory=list)  # the safetensors files that this machine has

    @classmethod
    def read(cls, folder: Path | None, given: Overrides, options: Options, warn: files.Warn) -> "EvalJob":
        def find(path: Path | None, option: str, *names: str) -> Path:
            found = path or next((folder / n for n in names if folder and (folder / n).is_file()), None)
            if found is None:
                where = f"{folder} has no {' or '.join(names)}" if folder else "no problem folder was given"
                raise ValueError(f"{where}; pass --{option} FILE")
            return found

        paths = [
            find(given.definition, "definition", "definition.json"),
            find(given.workload, "workload", "workload.jsonl"),
        ]
        definition = files.read_definition(paths[0], warn)
        workloads = files.read_workloads(paths[1], definition, warn)
        paths.append(find(given.solution, "solution", *SOLUTION_FILES))
        solution = files.read_solution(paths[2], definition, warn)
        config = Config()
        if given.config or (folder and (folder / "config.json").is_file()):
            paths.append(find(given.config, "config", "config.json"))
            config = files.read_config(paths[3], warn)
        paths += filter(os.path.isfile, (paths[2].parent / source.path for source in solution.sources))
        config.lock_clocks |= options.lock_clocks
        folders = list(dict.fromkeys(path.resolve() for path in (paths[1].parent, folder or paths[0].parent)))
        given_inputs = (source for workload in workloads for source in workload.inputs.values())
        stored = {source.path: source for source in given_inputs if isinstance(source, SafetensorsInput)}
        tensors = [path for source in stored.values() if (path := files.find_tensors(source, folders))]
        return cls(definition, workloads, solution, config, options, folders, paths, tensors)

    @cached_property
    def digest(self) -> str:
        """Changes when any of the files does."""
        parts = [self.definition, self.solution, self.config, *self.workloads]
        stamps = [(path, path.stat().st_size, path.stat().st_mtime_ns) for path in self.tensors]
        text = "\n".join([*map(str, [*self.folders, *stamps]), *(part.model_dump_json() for part in parts)])
        return hashlib.sha256(text.encode(errors="replace")).hexdigest()
