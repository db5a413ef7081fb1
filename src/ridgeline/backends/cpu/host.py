"""The instruction set that kernels are compiled for, and the vector shapes that follow from it."""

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
HAS_AVX512 = {"avx512f", "avx512bw", "avx512dq"} <= FEATURES
HAS_BF16_DOT = HAS_AVX512 and {"avx512bf16", "avx512vbmi"} <= FEATURES
# Without F16C, LLVM converts fp16 on x86 by calling functions that the process may lack.
HAS_FP16_CONVERSION = "f16c" in FEATURES or not llvm.get_process_triple().startswith("x86")
# AMX and Arm's BFMMLA outrun any vector code, and only oneDNN drives them.
HAS_MATRIX_UNIT = bool({"amx-bf16", "bf16"} & FEATURES)

# NEON shares AVX2's shapes: its 32 registers of 4 lanes pair up as 16 of 8.
LANES = 16 if HAS_AVX512 else 8
REGISTERS = 32 if HAS_AVX512 else 16
PANEL_VECTORS = REGISTERS // 8
PANEL = PANEL_VECTORS * LANES  # columns of the widest matrix tile
CACHE_LINE = 64
# Prefetching into L1 measures faster on AMD. Intel has few L1 miss buffers, which that would tie up.
PREFETCH_LEVEL = 1 if CPU_NAME.startswith("znver") else 2
