"""Made-up manifests. Digests are computed here, apart from the index's own code."""

import hashlib
import json
from functools import cache
from pathlib import Path

import pytest
import rfc8785
from jsonschema import Draft202012Validator

RECORDS = Path(__file__).resolve().parents[3] / "shared" / "records"
needs_records = pytest.mark.skipif(not RECORDS.is_dir(), reason="KernelIndex's published data is absent")


def sha(value):
    return "sha256:" + hashlib.sha256(rfc8785.dumps(value)).hexdigest()


def manifest(kind, name, spec, **metadata):
    return {
        "apiVersion": "kernelindex.dev/v1alpha1",
        "kind": kind,
        "metadata": {"name": name, **metadata},
        "spec": spec,
    }


def digest(value):
    value = value.get("run", value)
    return sha({key: value[key] for key in ("apiVersion", "kind", "spec")})


def operation(name="rmsnorm", hidden=4096):
    argument = {"name": "x", "tensor": {"shape": ["tokens", "hidden"], "dtype": "bf16"}}
    spec = {
        "family": "rmsnorm",
        "axes": {
            "tokens": {"role": "variable", "type": "integer"},
            "hidden": {"role": "constant", "type": "integer", "value": hidden},
        },
        "inputs": [argument],
        "outputs": [argument | {"name": "y"}],
        "semantics": {"mutation": "none", "determinism": "deterministic"},
    }
    return manifest("OperationSpec", name, spec)


OPERATION = operation()
OPERATION_DIGEST = digest(OPERATION)
PROJECT = manifest("SoftwareProject", "kernels", {"name": "Kernels"})


def workload(tokens=2048, operation=OPERATION_DIGEST):
    spec = {
        "operationSpecDigest": operation,
        "axes": {"tokens": tokens},
        "tensors": {"x": {"shape": [tokens, 4096], "dtype": "bf16"}},
        "correctness": {"comparator": "close", "maxAbsoluteError": 1e-7},
    }
    return manifest("WorkloadCase", f"tokens-{tokens}", spec)


def implementation(name="fused", title=None):
    spec = {
        "projectRevision": {"repository": "https://example.invalid/kernels", "version": name},
        "operation": {"specDigest": OPERATION_DIGEST},
        "callable": {"language": "triton"},
        "support": {"hardwareArchitectures": ["sm_100"], "dtypes": ["bf16"]},
        "licensing": {"declared": "MIT"},
    }
    return manifest("ImplementationRevision", name, spec, title=title or name)


def protocol(timer="events"):
    spec = {"harness": {"name": "toy"}, "measurement": {"timer": timer, "primaryStatistic": "median"}}
    return manifest("BenchmarkProtocol", "toy", spec)


def environment(gpu="NVIDIA B200"):
    hardware = {"vendor": "nvidia", "product": gpu, "architecture": "sm_100"}
    return manifest(
        "ExecutionEnvironment", "box", {"hardware": hardware, "software": {"cudaToolkit": "13.1"}}
    )


class Submission(dict):
    def __init__(self):
        super().__init__(
            projects=[PROJECT], operations=[OPERATION], workloads=[], implementations=[], runs=[]
        )
        self._digests = {}

    def _once(self, make, *arguments):
        if (key := (make, *arguments)) not in self._digests:
            value = make(*arguments)
            self._digests[key] = digest(value)
            if make is workload:
                self["workloads"].append(value)
            elif make is implementation:
                self["implementations"].append({"manifest": value, "projectSlug": "kernels"})
        return self._digests[key]

    def add(
        self,
        ns,
        name="fused",
        *,
        title=None,
        day=1,
        interval=None,
        tokens=2048,
        gpu="NVIDIA B200",
        timer="events",
        **changes,
    ):
        """Add a run, and return its digest. With `ns` of None it has no timing."""
        spec = {
            "implementationDigest": self._once(implementation, name, title),
            "workloadDigest": self._once(workload, tokens),
            "protocolDigest": self._once(protocol, timer),
            "environmentDigest": self._once(environment, gpu),
            "status": "passed",
            "observedAt": f"2026-03-{day:02}T12:00:00Z",
        }
        if ns is not None:
            latency = {"median": ns, **({"confidence95": list(interval)} if interval else {})}
            spec["timing"] = {"primaryStatistic": "median", "latencyNs": latency}
        run = manifest("BenchmarkRun", "run", spec | changes)
        self["runs"].append({"run": run, "protocol": protocol(timer), "environment": environment(gpu)})
        return digest(run)


def trace(latency_ms=0.0123455, status="PASSED", hardware="NVIDIA_H100", solution="mine", **workload):
    passed = status == "PASSED"
    return {
        "definition": "RMSNorm_h4096",
        "solution": solution,
        "workload": {"uuid": "a1", "axes": {"M": 7}, "inputs": {"x": {"type": "random"}}, **workload},
        "evaluation": {
            "status": status,
            "environment": {"hardware": hardware, "libs": {"torch": "2.11.0", "cuda": "13.0"}},
            "timestamp": "2026-05-01T10:00:00.123456",
            "log": "/home/someone/secret.py",
            "correctness": {"max_relative_error": "Infinity", "max_absolute_error": 0.5} if passed else None,
            "performance": {"latency_ms": latency_ms, "speedup_factor": 2.5} if passed else None,
        },
    }


def page(triple, printed=None, key="sha256:", banner=""):
    """A run as a page saved as text."""
    return (
        f"Run 0 · KernelIndex\n\n{banner}\n\nRank 4 in its comparison group\n\n"
        "Identity\n\nimplementationPaged\n\nsourceThe Board\n\n"
        f"comparison key{key[:23]}…\n\n{(printed or digest(triple))[:30]}…\n\nCanonical manifest\n\n"
        f"Show manifest\n\n{json.dumps(triple, indent=2)}\n\n"
        "Published 2026-08-24 · ToyAll results for Norm →JSON"
    )


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@cache
def schemas():
    """Validators for KernelIndex's published schemas, by kind."""
    found = [json.loads(path.read_text()) for path in (RECORDS / "schemas").iterdir()]
    return {schema["title"]: Draft202012Validator(schema) for schema in found}


def manifests_in(export):
    for line in export:
        if found := line["row"].get("manifest"):
            yield from found.values() if "run" in found else [found]
