"""The checks of `rlcli selftest`, on real GPUs."""

import pytest
import torch

from rlcli.commands.selftest.checks import CHECKS, Machine, run_check
from rlcli.planning.plan import visible_gpus
from rlcli.sampling.vllm.command import which_vllm

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU and `-m gpu`"),
]


@pytest.mark.parametrize("name", CHECKS)
def test_the_check_passes(name):
    result = run_check(name, Machine(visible_gpus(), which_vllm(None)))
    if result.status == "skipped":
        pytest.skip(result.detail)
    assert result.status == "passed", result.detail
