import pytest
import torch

from support.layouts import same_bits

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
fp8 = pytest.importorskip("ridgeline.backends.gpu.fp8_rounding")

FP8 = torch.float8_e4m3fn


@triton.jit
def round_in_place(values):
    pointers = values + tl.arange(0, 512)
    tl.store(pointers, fp8.round_to_odd(tl.load(pointers)))


@pytest.mark.backends("interpreter", "cuda")
def test_a_gpu_that_reaches_fp8_through_fp16_gets_the_same_bits(backend):
    steps = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = torch.cat([(steps[:-1] + steps[1:]) / 2, torch.tensor([0, 440])])
    values = torch.cat([ties * (1 - 2**-20), ties, ties * (1 + 2**-20), ties * -(1 + 2**-20)])
    direct = values.to(FP8)
    assert not same_bits(values.half().to(FP8), direct)
    values = values.to(backend.device)
    round_in_place[(1,)](values)
    assert same_bits(values.cpu().half().to(FP8), direct)
