"""Images as the decoder reads them: the embeddings that take the places of their tokens, and their positions.

Every family wraps its decoder in code of its own that encodes images. We run that code on one image at a time and stop
it where it calls the decoder. What it was about to hand over then goes into a packed row like any other tokens.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from rlcli.data.processor import Processor
from rlcli.models.anatomy import decoder_of, tower_parameters
from rlcli.models.hardware import Hardware
from rlcli.models.rows import Row, Tokens
from rlcli.types import Image

CACHE_BYTES = 2**30  # Of host memory. An image of 1,000 tokens takes about 8 MB.
AXES = 3  # Time, height and width.


@dataclass(frozen=True)
class EncodedImage:
    # (tokens, depths, hidden size). The first replaces the embeddings. Qwen3-VL adds others to its first layers.
    features: Tensor
    offsets: Tensor | None  # (tokens, axes), from the image's first position. None where positions have one axis.


class _ReachedDecoder(Exception):
    """Holds the decoder's arguments."""


def _stop(decoder: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
    raise _ReachedDecoder(kwargs)


class Vision:
    def __init__(self, model: Any, processor: Processor, hardware: Hardware) -> None:
        self._model = model
        self._processor = processor
        self._hardware = hardware
        self._image_id: int = model.config.image_token_id
        self._is_trained = any(parameter.requires_grad for parameter in tower_parameters(model))
        self._cache: OrderedDict[Image, EncodedImage] = OrderedDict()

    def fill_in(self, row: Row, tokens: Tokens) -> Tokens:
        """The row's tokens with the features and positions of its images."""
        places: list[int] = []
        features: list[Tensor] = []
        spans: list[tuple[int, range]] = []
        positions = None
        for tree in row.trees:
            own = [tree.start + place for place, token in enumerate(tree.prompt) if token == self._image_id]
            for image in map(self._encode, tree.images):
                taken, own = own[: len(image.features)], own[len(image.features) :]
                places += taken
                features.append(image.features.to(self._hardware.device))
                spans += [(tree.start, run) for run in _runs(taken)]
                if image.offsets is not None:
                    if positions is None:
                        positions = row.positions[:, None].repeat(1, AXES)
                    _place_image(positions[taken[0] : tree.end], image.offsets.to(positions.device))

        index, joined = torch.tensor(places, device=row.ids.device), torch.cat(features)
        # Gemma 4 has further embeddings for each layer, and looks up those of its padding token for an image.
        stand_in = getattr(self._model.config.get_text_config(), "pad_token_id", None) or 0
        return replace(
            tokens,
            ids=row.ids.index_fill(0, index, stand_in),
            axes=positions,
            is_image=torch.zeros_like(row.ids, dtype=torch.bool).index_fill(0, index, True),
            features=joined.new_zeros(len(row.ids), *joined.shape[1:]).index_copy(0, index, joined),
            image_spans=spans,
        )

    def unused_weights(self) -> Tensor | float:
        """A zero that gives every trained weight of the towers a gradient, also in a row without images.

        FSDP reduces the gradients that exist, and would wait for ever if processes differed in which do.
        """
        trained = (parameter for parameter in tower_parameters(self._model) if parameter.requires_grad)
        return sum(0.0 * parameter.flatten()[0] for parameter in trained)

    def _encode(self, image: Image) -> EncodedImage:
        """A frozen tower's result is kept, so that sampling and every pass of the update share it."""
        if self._is_trained:
            return self._run_tower(image)
        if image not in self._cache:
            with torch.no_grad():
                encoded = self._run_tower(image)
            self._cache[image] = replace(encoded, features=encoded.features.cpu())
            self._make_room()
        self._cache.move_to_end(image)
        return self._cache[image]

    def _make_room(self) -> None:
        size = sum(len(image.data) + encoded.features.nbytes for image, encoded in self._cache.items())
        while size > CACHE_BYTES and len(self._cache) > 1:
            image, encoded = self._cache.popitem(last=False)
            size -= len(image.data) + encoded.features.nbytes

    def _run_tower(self, image: Image) -> EncodedImage:
        inputs = self._processor.inputs(self._processor.placeholder, [image]).to(self._hardware.device)
        handed: dict[str, Any] = {}
        try:
            hook = decoder_of(self._model).register_forward_pre_hook(_stop, with_kwargs=True)
            with hook, self._hardware.autocast():
                self._model(**inputs, use_cache=False)
        except _ReachedDecoder as reached:
            [handed] = reached.args

        is_image = inputs["input_ids"][0] == self._image_id
        embeddings = handed["inputs_embeds"][0, is_image]
        deeper = [values.to(embeddings.dtype) for values in handed.get("deepstack_visual_embeds") or []]
        offsets = None
        if (positions := handed.get("position_ids")) is not None and positions.dim() == 3:
            offsets = positions[-AXES:, 0, is_image].T.cpu()
            offsets = offsets - offsets.min()
        return EncodedImage(torch.stack([embeddings, *deeper], dim=1), offsets)


def _place_image(positions: Tensor, offsets: Tensor) -> None:
    """`positions` begins at the image. Text goes on after the image's greatest position, not after its last token."""
    count = len(offsets)
    positions[:count] = positions[0, 0] + offsets
    positions[count:] -= count - (offsets.max() + 1)


def _runs(places: Sequence[int]) -> list[range]:
    """An image may be several runs of tokens, such as one for each tile."""
    runs = [[place for _, place in run] for _, run in groupby(enumerate(places), key=lambda pair: pair[1] - pair[0])]
    return [range(run[0], run[-1] + 1) for run in runs]
