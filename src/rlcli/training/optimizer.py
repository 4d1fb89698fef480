"""The optimiser and its schedule, with clipping and a guard against non-finite updates."""

import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import get_scheduler
from transformers.optimization import Adafactor

from rlcli.config.specs import OptimizerSpec, Schedule
from rlcli.models.policy import Policy
from rlcli.parallel.sharding import fill, full_tensor, local
from rlcli.system.errors import RunError, UserError, first_line

log = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 5


class Optimizer:
    def __init__(self, policy: Policy, spec: OptimizerSpec, schedule: Schedule) -> None:
        self.parameters = policy.trained_parameters()
        self.learning_rate = spec.learning_rate
        self.updates_begun = 0  # While this stays the same, so do the weights and the optimiser's state.
        self._world = policy.world
        self._max_norm = spec.max_grad_norm
        self._skips_in_a_row = 0
        self._optimizer = _torch_optimizer(list(self.parameters.values()), spec)
        self._learning_rates = learning_rate_schedule(spec, schedule)

    def set_rate_for(self, step: int) -> None:
        self.learning_rate = self._learning_rates(step)
        for group in self._optimizer.param_groups:
            group["lr"] = self.learning_rate

    def apply_gradients(self) -> float | None:
        """Make one update. Returns the gradient's norm before clipping, or None if the update was skipped."""
        gradients = [local(p.grad) for p in self.parameters.values() if p.grad is not None]
        ours = nn.utils.get_total_norm(gradients).item()
        norm = math.hypot(*self._world.gather(ours)) / math.sqrt(self._world.layout.replicas)
        if math.isfinite(norm):
            if 0 < self._max_norm < norm:
                torch._foreach_mul_(gradients, self._max_norm / (norm + 1e-6))
            self.updates_begun += 1
            self._optimizer.step()
        for parameter in self.parameters.values():
            parameter.grad = None
        if math.isfinite(norm):
            self._skips_in_a_row = 0
            return norm

        self._skips_in_a_row += 1
        if self._skips_in_a_row == MAX_SKIPS_IN_A_ROW:
            raise RunError(
                f"The gradient was not finite in {MAX_SKIPS_IN_A_ROW} updates in a row, none of which was applied. "
                "Lower `learning_rate`, and check the size of the rewards."
            )
        log.warning("The gradient is not finite, so this update is skipped. The weights are unchanged.")
        return None

    @contextmanager
    def memory_reserved(self) -> Iterator[None]:
        """Hold the memory that AdamW will take at its first update."""
        slots = 2 if isinstance(self._optimizer, torch.optim.AdamW) and not self._optimizer.state else 0
        reserved = [torch.zeros_like(local(parameter)) for parameter in self.parameters.values() for _ in range(slots)]
        yield
        reserved.clear()

    def state(self) -> dict[tuple[str, str], Tensor]:
        """The state by parameter and slot, such as `exp_avg`."""
        return {
            (name, slot): torch.as_tensor(value)
            for name, parameter in self.parameters.items()
            for slot, value in self._optimizer.state.get(parameter, {}).items()
        }

    def blank_state(self, name: str, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """A tensor to load a stored slot into."""
        parameter = self.parameters[name]
        if shape == parameter.shape and not isinstance(self._optimizer, WholeTensorAdafactor):
            return torch.zeros_like(parameter.detach())
        is_on_device = shape or self._optimizer.defaults.get("fused")  # Unfused AdamW counts its steps on the CPU.
        return torch.zeros(shape, dtype=dtype, device=parameter.device if is_on_device else "cpu")

    def forget_state(self) -> None:
        self._optimizer.state.clear()

    def load_state(self, state: dict[tuple[str, str], Tensor]) -> None:
        for (name, slot), value in state.items():
            self._optimizer.state[self.parameters[name]][slot] = value


def _torch_optimizer(parameters: list[nn.Parameter], spec: OptimizerSpec) -> torch.optim.Optimizer:
    # Vectors are biases and norms, which are not decayed.
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": spec.weight_decay},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]] or groups[:1]
    rate = spec.learning_rate
    match spec.optimizer:
        case "sgd":
            return torch.optim.SGD(groups, lr=rate)
        case "adafactor":
            return WholeTensorAdafactor(groups, {"lr": rate})
        case "adamw_torch" | "adamw_torch_fused":
            betas = (spec.adam_beta1, spec.adam_beta2)
            fused = spec.optimizer == "adamw_torch_fused" or None
            return torch.optim.AdamW(groups, lr=rate, betas=betas, eps=spec.adam_epsilon, fused=fused)


def learning_rate_schedule(spec: OptimizerSpec, schedule: Schedule) -> Callable[[int], float]:
    """The learning rate of each step, from 1. As a pure function it has no state for a checkpoint to keep."""
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=spec.learning_rate)
    try:
        with warnings.catch_warnings(action="ignore"):
            arguments = schedule.warmup_steps, schedule.steps, spec.lr_scheduler_kwargs
            [factor] = get_scheduler(spec.lr_scheduler, stand_in, *arguments).lr_lambdas
    except (TypeError, ValueError) as error:
        raise UserError(
            f"`lr_scheduler_kwargs` do not fit `{spec.lr_scheduler}`: {first_line(error)}. "
            "See that schedule in transformers' documentation."
        ) from None
    return lambda step: spec.learning_rate * float(factor(step - 1))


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
