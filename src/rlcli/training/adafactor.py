"""transformers' Adafactor, for weights that may be sharded."""

from typing import Any

import torch
from transformers.optimization import Adafactor

from rlcli.parallel.sharding import fill, full_tensor


class WholeTensorAdafactor(torch.optim.Optimizer):
    """Adafactor averages over rows and columns, so it is run on one gathered weight at a time. Its state is small."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            options = {"lr": group["lr"], "weight_decay": group["weight_decay"]}
            for parameter in group["params"]:
                if parameter.grad is not None:
                    weight = full_tensor(parameter).clone()
                    weight.grad = full_tensor(parameter.grad)
                    inner = Adafactor([weight], scale_parameter=False, relative_step=False, **options)
                    inner.state[weight] = self.state[parameter]
                    inner.step()
                    fill(parameter, weight)
