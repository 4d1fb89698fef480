"""A LoRA layer that makes no pass over its input or output besides the matrix products.

peft scales the adapter's output and adds it to the base layer's, and autograd then adds two gradients of the input.
Here each of those sums is part of a product.
"""

from collections.abc import Callable
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from torch.nn.functional import linear


class FusedLoraLinear(lora.Linear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base = self.base_layer
        # Another class, such as a unit of FSDP, does more than multiply.
        if self.disable_adapters or self.merged or type(base) is not nn.Linear or base.weight.requires_grad:
            return super().forward(x, *args, **kwargs)
        [name] = self.active_adapters
        inputs = x.flatten(0, -2)
        dropped = self.lora_dropout[name](inputs)
        adapter: Any = self.lora_A[name].weight, self.lora_B[name].weight, self.scaling[name]
        if torch.is_grad_enabled():
            output = _with_gradients(inputs, dropped, base.weight, base.bias, *adapter)
        else:
            output, _ = _product(inputs, dropped, base.weight, base.bias, *adapter)
        reshaped: Tensor = output.view(*x.shape[:-1], output.shape[-1])
        return reshaped


def _product(
    inputs: Tensor, dropped: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The output, and the adapter's narrow activations."""
    output = linear(inputs, weight, bias)
    narrow = linear(dropped, down).to(output.dtype) * scale
    return output.addmm_(narrow, up.T.to(output.dtype)), narrow


class _LoraProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *operands: Any) -> Tensor:
        inputs, dropped, weight, _, down, up, context.scale = operands
        output, narrow = _product(*operands)
        context.has_dropout = dropped is not inputs
        context.save_for_backward(dropped, weight, down, up, narrow)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dropped, weight, down, up, narrow = (saved.to(gradient.dtype) for saved in context.saved_tensors)
        of_narrow = (gradient @ up) * context.scale
        of_inputs = of_dropped = None
        if context.needs_input_grad[0]:
            of_inputs = gradient @ weight
            if context.has_dropout:
                of_dropped = of_narrow @ down
            else:
                of_inputs.addmm_(of_narrow, down)
        of_up = (narrow.T @ gradient).T  # MKL is four times as fast with the narrow side first.
        return of_inputs, of_dropped, None, None, of_narrow.T @ dropped, of_up, None


_with_gradients: Callable[..., Tensor] = _LoraProduct.apply
