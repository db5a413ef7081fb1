"""All that depends on the processor's instruction set, in one table. No other module tests a feature."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from . import host
from .instructions import avx512, portable, soft_fp16


@dataclass(frozen=True)
class InstructionSet:
    features: tuple[str, ...] = ()  # that the processor must have, as LLVM names them
    architecture: str = ""  # the start of LLVM's name for it, or "" for any
    # NEON shares these shapes with AVX2: its 32 registers of 4 lanes pair up as 16 of 8.
    lanes: int = 8
    registers: int = 16
    bf16_tile: str = "fp32"  # the module of `matmul.tiles` that multiplies bf16 and FP8
    prefers_onednn: bool = False  # it has a matrix unit, which outruns our tiles and which oneDNN drives
    emit_exp2: Callable[..., Any] = portable.emit_exp2
    emit_to_bf16: Callable[..., Any] = portable.emit_to_bf16
    emit_from_fp16: Callable[..., Any] = portable.emit_from_fp16
    emit_to_fp16: Callable[..., Any] = portable.emit_to_fp16


_AVX512 = InstructionSet(
    ("avx512f", "avx512bw", "avx512dq"), lanes=16, registers=32, emit_exp2=avx512.emit_exp2
)
_AVX512_BF16 = replace(
    _AVX512,
    features=(*_AVX512.features, "avx512bf16", "avx512vbmi"),
    bf16_tile="bf16_pairs",
    emit_to_bf16=avx512.emit_to_bf16,
)

# A processor gets the first that it can run.
INSTRUCTION_SETS = {
    "AMX": replace(_AVX512_BF16, features=(*_AVX512_BF16.features, "amx-bf16"), prefers_onednn=True),
    "AVX-512 BF16": _AVX512_BF16,
    "AVX-512": _AVX512,
    "AVX2": InstructionSet(("f16c",)),  # LLVM finds the rest of it by itself
    "SSE2": InstructionSet(
        architecture="x86", emit_from_fp16=soft_fp16.emit_from_fp16, emit_to_fp16=soft_fp16.emit_to_fp16
    ),
    "Arm BF16": InstructionSet(("bf16",), prefers_onednn=True),
    "portable": InstructionSet(),
}


def find_instruction_set(triple: str, features: frozenset[str]) -> InstructionSet:
    return next(
        candidate
        for candidate in INSTRUCTION_SETS.values()
        if triple.startswith(candidate.architecture) and features.issuperset(candidate.features)
    )


INSTRUCTION_SET = find_instruction_set(host.TRIPLE, host.FEATURES)
LANES, REGISTERS = INSTRUCTION_SET.lanes, INSTRUCTION_SET.registers
