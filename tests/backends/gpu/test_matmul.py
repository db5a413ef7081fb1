"""What the matrix core does beyond the ops' present needs."""

import pytest
import torch

pytest.importorskip("triton")

from ridgeline.backends.gpu.matmul import Projection, multiply
from ridgeline.backends.gpu.matmul.config import ProductConfig
from ridgeline.backends.gpu.plan import planned
from support.gpu_core import project_rows, project_rows_in_fp8

pytestmark = pytest.mark.backends("interpreter", "cuda")


def small_integers(backend, *shape):
    """Their products are exact, so results can be compared for equality."""
    return torch.randint(-2, 3, shape).to(backend.device, torch.float16)


@pytest.mark.parametrize("widths", [[40], [40, 8], [33, 1, 64, 7, 40]], ids=len)
def test_any_number_of_weights(backend, widths):
    x, weights = small_integers(backend, 150, 72), [small_integers(backend, width, 72) for width in widths]
    biases = [None if place % 2 else small_integers(backend, width) for place, width in enumerate(widths)]
    outs = [x.new_empty(150, width) for width in widths]
    project_rows(x, None, weights, biases, outs)
    for out, weight, bias in zip(outs, weights, biases, strict=True):
        assert torch.equal(out, torch.nn.functional.linear(x, weight, bias))


@pytest.mark.sanitize
def test_gathered_rows_may_repeat_and_one_out_of_range_is_zero(backend):
    x, weight = small_integers(backend, 5, 72), small_integers(backend, 40, 72)
    rows, out = torch.tensor([4, 0, 0, 5, -1, 2**40, 3], device=backend.device), x.new_empty(7, 40)
    project_rows(x, rows, [weight], [None], [out])
    assert torch.equal(out[[0, 1, 2, 6]], x[[4, 0, 0, 3]] @ weight.T)
    assert not out[3:6].any()


@pytest.mark.parametrize(("splits", "head_dim", "cause"), [(1, 64, "holds a head"), (2, 32, "partial sums")])
def test_an_epilogue_needs_whole_heads_and_whole_sums(backend, splits, head_dim, cause):
    @planned
    def normalize(plan, x, norm_weight, out):
        config = ProductConfig(64, 32, 32, warps=4, stages=2, splits=splits)
        multiply(plan, config, x, [Projection(x, out, norm_weight=norm_weight)], head_dim=head_dim)

    x = small_integers(backend, 64, 64)
    with pytest.raises(ValueError, match=cause):
        normalize(x, x[0], x.new_empty(splits * 64, 64))


def test_gathered_fp8_rows_keep_their_own_scales(backend):
    if backend.name == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    x = small_integers(backend, 5, 256) * torch.tensor([1, 2, 4, 8, 16], device=backend.device)[:, None]
    weight, rows = small_integers(backend, 40, 256), torch.tensor([4, 0, 0, 2], device=backend.device)
    whole, gathered = x.new_empty(5, 40), x.new_empty(4, 40)
    project_rows_in_fp8(x, None, weight, whole)
    project_rows_in_fp8(x, rows, weight, gathered)
    assert whole.any()
    assert torch.equal(gathered, whole[rows])
