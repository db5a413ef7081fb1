"""The numbers that define block-scaled FP8, as DeepSeek and Qwen checkpoints store it.

Both back ends and the references read them, so this module imports nothing.
"""

BLOCK = 128  # elements along each side of a block that shares one scale
E4M3_MAX = 448.0  # the largest finite e4m3 number, to which a block's largest magnitude is scaled
MIN_SCALE = 1e-12  # the scale of a block of zeros


def count_blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK
