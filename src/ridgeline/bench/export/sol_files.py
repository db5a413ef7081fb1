"""Writes a suite's solution and problem in SOL-ExecBench's formats."""

import json
from typing import Any

from .. import catalog
from ..contract import Suite
from . import sources

PACKAGE = "ridgeline_kernels"


def solution(suite: str) -> str:
    """The text of `solution.json`."""
    folder = catalog.folder(suite)
    files = {
        "kernel.py": f"from {PACKAGE}.bench.suites.{folder.name}.solution import run\n",
        **sources.as_package(folder / "solution.py", PACKAGE),
    }
    spec = {
        "languages": ["triton"],
        "target_hardware": ["B200", "LOCAL"],
        "entry_point": "kernel.py::run",
        "destination_passing_style": False,
        "dependencies": ["torch", "triton"],
    }
    document = {
        "name": f"ridgeline_{suite}",
        "definition": catalog.facts(suite)["problem"],
        "author": "Ridgeline",
        "description": f"Ridgeline's {suite} kernel (Apache-2.0).",
        "spec": spec,
        "sources": [{"path": path, "content": content} for path, content in files.items()],
    }
    return json.dumps(document, indent=2) + "\n"


def problem(suite: Suite, small: bool = False) -> dict[str, str]:
    """The text of `definition.json` and `workload.jsonl`, by name."""
    if (facts := suite.problem) is None:
        raise ValueError(f"the {suite.name} suite has no official problem")
    reference = sources.as_one_file(catalog.folder(suite.name) / "reference.py")
    if facts.lengths and not small:
        reference += f"\n\nLENGTHS.update({ {(len(each), sum(each)): each for each in facts.lengths} })\n"
    is_custom = "def draw_inputs(" in reference
    constants = facts.constants | (facts.small_constants if small else {})
    shapes = "Small shapes." if small else f"The official shapes. {suite.note}".strip()
    definition = {
        "name": catalog.facts(suite.name)["problem"],
        "description": f"Ridgeline's {suite.name} suite, with its own reference and inputs. {shapes}",
        "axes": {name: {"type": "var"} for name in facts.workloads[0]}
        | {name: {"type": "const", "value": value} for name, value in constants.items()}
        | {name: {"type": "expr", "expression": text} for name, text in facts.expressions.items()},
        "inputs": {name: _tensor(text) for name, text in facts.inputs.items()},
        "outputs": {name: _tensor(text) for name, text in facts.outputs.items()},
        "reference": reference,
        "custom_inputs_entrypoint": "draw_inputs" if is_custom else None,
    }
    inputs: dict[str, Any] = {name: {"type": "custom" if is_custom else "random"} for name in facts.inputs}
    inputs |= {name: {"type": "scalar", "value": value} for name, value in facts.scalars.items()}
    tolerance = {"max_atol": facts.atol, "max_rtol": facts.rtol}
    lines = [
        json.dumps(
            {
                "uuid": f"ridgeline-{suite.name}-{index}",
                "axes": axes,
                "inputs": inputs,
                "tolerance": tolerance,
            }
        )
        for index, axes in enumerate(facts.small if small else facts.workloads)
    ]
    return {
        "definition.json": json.dumps(definition, indent=2) + "\n",
        "workload.jsonl": "\n".join(lines) + "\n",
    }


def _tensor(text: str) -> dict[str, Any]:
    axes, _, dtype = text.partition(":")
    return {"shape": axes.split() or None, "dtype": dtype or "bfloat16"}
