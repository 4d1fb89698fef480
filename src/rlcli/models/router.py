"""The load-balancing loss of a mixture of experts, by the model's own formula."""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from rlcli.system.errors import UserError


def router_coefficient(model: Any, asked: float | None) -> float:
    config = model.config.get_text_config()
    has_loss = hasattr(config, "output_router_logits") and _formula(model) is not None
    if asked and not has_loss:
        raise UserError(f"`trl.router_aux_loss_coef`: {type(model).__name__} has no load-balancing loss. Remove it.")
    own = getattr(config, "router_aux_loss_coef", None) or 0.0
    return (own if asked is None else asked) if has_loss else 0.0


def router_loss(model: Any, logits_by_layer: Sequence[Tensor], tokens: int) -> Tensor:
    """Over the row's first `tokens`, which leaves out any padding."""
    config: PreTrainedConfig = model.config.get_text_config()
    logits = tuple(layer.flatten(0, -2)[: max(tokens, 1)] for layer in logits_by_layer)
    loss: Tensor = _formula(model)(logits, logits[0].shape[-1], config.num_experts_per_tok)
    return loss


def _formula(model: nn.Module) -> Any:
    return getattr(sys.modules[type(model).__module__], "load_balancing_loss_func", None)
