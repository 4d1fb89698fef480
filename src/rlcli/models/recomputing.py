"""Let the backward pass make a tensor again, where that is cheap and keeping it is not."""

from collections.abc import Callable
from functools import cache
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

Recipe = Callable[[], Tensor]

# For each recomputable tensor that is alive: its recipe, and torch's count of the changes made to it in place.
_recipes: WeakKeyDictionary[UntypedStorage, tuple[Recipe, int]] = WeakKeyDictionary()


def recomputable(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """The function's result. It must change no input, and depend neither on autocast nor on random numbers."""
    result = function(*inputs)
    # The recipe of a view would keep that view's storage, and so its own entry, alive.
    if torch.is_grad_enabled() and all(result.untyped_storage() is not given.untyped_storage() for given in inputs):
        kept = list(map(_keep, inputs))
        _recipes[result.untyped_storage()] = cache(lambda: function(*(get() for get in kept))), result._version
    return result


def keeping_recipes() -> torch.autograd.graph.saved_tensors_hooks:
    """Within this, autograd keeps the recipe in place of a recomputable tensor, or of any view of it.

    A block under gradient checkpointing has hooks of its own, and keeps nothing at all.
    """
    return torch.autograd.graph.saved_tensors_hooks(_as_recipe, lambda recipe: recipe())


def _as_recipe(saved: Tensor) -> Recipe:
    recipe, version = _recipes.get(saved.untyped_storage(), (None, 0))
    if recipe is None or version != saved._version:
        return _keep(saved)
    layout = saved.shape, saved.stride(), saved.storage_offset()
    return lambda: recipe().as_strided(*layout)


def _keep(tensor: Tensor) -> Recipe:
    """With the check that autograd makes itself when there are no hooks."""
    kept, version = tensor.detach(), tensor._version  # Detached, or the graph could hold its own output for ever.

    def get() -> Tensor:
        if kept._version != version:
            raise RuntimeError("The model has changed a tensor in place that its backward pass needs.")
        return kept

    return get
