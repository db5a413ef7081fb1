"""A process's first call imports and compiles, which must survive what happens around it."""

import pytest

from backends.cpu.workloads import TESTS, run_python

FIRST_CALL = TESTS / "backends/cpu" / "first_call.py"
# One module each from registering the ops, importing the back end, and compiling.
STAGES = ["ridgeline.ops.routing.rule", "numba.core.types.functions", "numba.np.arraymath"]


def test_a_call_works_after_ctrl_c_at_any_stage(tmp_path):
    run_python(FIRST_CALL, "interrupt", *STAGES, RIDGELINE_CACHE=tmp_path)


@pytest.mark.parametrize("module", STAGES[:2])
def test_a_child_that_is_forked_meanwhile_can_call(module):
    run_python(FIRST_CALL, "fork", module)


WITHOUT_PRIVATE_NAMES = """
import torch
from torch.autograd import forward_ad

private = [
    (torch._C._dynamo.eval_frame, "_FrameExecStrategy"),
    (torch._C, "_len_torch_dispatch_stack"),
    (torch._C, "_is_torch_function_mode_enabled"),
    (torch._C, "_are_functorch_transforms_active"),
    (torch._C, "_is_tracing"),
    (torch.autograd, "_profiler_enabled"),
]
for owner, name in private:
    delattr(owner, name)
import ridgeline as rl

ones, lse = torch.ones(1, 1, 16), torch.zeros(1, 1)
print(rl.merge_attention(ones, lse, 3 * ones, lse)[0].mean().item())
"""


def test_the_ops_need_none_of_pytorchs_private_names():
    assert run_python("-c", WITHOUT_PRIVATE_NAMES).strip() == "2.0"
