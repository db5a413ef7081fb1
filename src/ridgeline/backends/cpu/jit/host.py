"""The processor that kernels are compiled for."""

import llvmlite.binding as llvm
import numba
import torch
from numba.core.codegen import get_host_cpu_features


def _target() -> tuple[str, frozenset[str]]:
    """The host's CPU and features, unless Numba's or PyTorch's environment holds them lower."""
    name = numba.config.CPU_NAME or llvm.get_host_cpu_name()
    flags = numba.config.CPU_FEATURES
    if flags is None:
        flags = get_host_cpu_features()
    features = {flag[1:] for flag in flags.split(",") if flag.startswith("+")}
    if "avx512f" in features and torch.backends.cpu.get_cpu_capability() != "AVX512":
        return "haswell", frozenset(features & {"avx", "avx2", "fma", "f16c", "bmi", "bmi2"})
    return name, frozenset(features)


CPU_NAME, FEATURES = _target()
TRIPLE = llvm.get_process_triple()
CACHE_LINE = 64
# Prefetching into L1 measures faster on AMD. Intel has few L1 miss buffers, which that would tie up.
PREFETCH_LEVEL = 1 if CPU_NAME.startswith("znver") else 2
