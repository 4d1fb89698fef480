"""A multimodal model's processor, which turns an image into pixel values, and its placeholder into many tokens."""

import base64
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from PIL import Image as Pillow
from PIL import ImageOps
from transformers import AutoProcessor, BatchFeature, PreTrainedTokenizerBase, ProcessorMixin

from rlcli.config.specs import ModelSpec
from rlcli.data.images import check_image
from rlcli.system.errors import UserError, did_you_mean, first_line
from rlcli.system.pictures import encoded, opened, upright_rgb
from rlcli.types import Image


class Processor:
    """It loads at first use, so that a run on text alone needs none of its files or libraries."""

    def __init__(self, model: ModelSpec, image_token_id: int, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        """`tokenizer` replaces the model's own."""
        self._model = model
        self._spec = model.images
        self._image_token_id = image_token_id
        self._tokenizer = tokenizer
        self._tokens_by_size: dict[tuple[int, int], int] = {}

    @cached_property
    def _processor(self) -> Any:
        processor = load_processor(self._model)
        processor.tokenizer = self._tokenizer or processor.tokenizer
        return processor

    @property
    def placeholder(self) -> str:
        """What the chat template writes for an image."""
        return str(self._processor.image_token)

    def inputs(self, text: str, images: Sequence[Image]) -> BatchFeature:
        """All that the stock model takes for this prompt."""
        pictures = [list(map(self._resized, images))]
        inputs: BatchFeature = self._processor(
            text=[text], images=pictures, add_special_tokens=False, return_tensors="pt"
        )
        return inputs.to(torch.float32)  # Llama 4's pixels come in bfloat16, whatever type the model has.

    def data_url(self, image: Image) -> str:
        """The same pixels, for a server that has a processor of its own."""
        return f"data:image/png;base64,{base64.b64encode(encoded(self._resized(image), 'PNG')).decode()}"

    def added_tokens(self, text: str, images: Sequence[Image], origin: str) -> int:
        """By how many tokens a prompt grows when its placeholders are expanded. Also checks its images."""
        self._check_placeholders(text, len(images), origin)
        added = 0
        for image in images:
            size = check_image(image, origin)
            if self._spec.image_size:
                size = 0, 0
            if size not in self._tokens_by_size:
                self._tokens_by_size[size] = self._count_tokens(image, origin)
            added += self._tokens_by_size[size] - 1
        return added

    def _count_tokens(self, image: Image, origin: str) -> int:
        placeholder = self.placeholder
        try:
            return len(self.inputs(placeholder, [image])["input_ids"][0])
        except Exception as error:  # Processors fail in their own ways, for example on a very narrow image.
            cause = f"the model's processor refuses its image: {first_line(error)}"
            raise UserError(f"{origin}: {cause}. Check `processor_kwargs`, or set `image_size`.") from None

    def _check_placeholders(self, text: str, images: int, origin: str) -> None:
        filled = self._processor.tokenizer.convert_ids_to_tokens(self._image_token_id)
        for token, expected in ({filled: 0} | {self.placeholder: images}).items():
            if (found := text.count(token)) != expected:
                advice = "Take it out of the text." if found > expected else "Use a `chat_template` that shows images."
                raise UserError(
                    f"{origin} has {images} image(s), but its prompt has `{token}` {found} time(s). {advice}"
                )

    def _resized(self, image: Image) -> Pillow.Image:
        picture, size = upright_rgb(opened(image.data)), self._spec.image_size
        method = Pillow.Resampling[self._spec.image_resize_algorithm.upper()]
        if isinstance(size, int):
            return ImageOps.pad(picture, (size, size), method, color="black")
        return picture.resize(size, method) if size else picture


def load_processor(model: ModelSpec) -> Any:
    settings = model.images.processor_kwargs
    try:
        processor = AutoProcessor.from_pretrained(
            model.source, revision=model.revision, trust_remote_code=model.trust_remote_code, **settings
        )
    except (OSError, ValueError, TypeError, ImportError) as error:
        advice = "Check `processor_kwargs`, and that the model has its processor's files."
        if "torchvision" in str(error).lower():
            advice = "Run `pip install torchvision`."
        raise UserError(
            f"`base_model`: cannot load the processor of `{model.name}`: {first_line(error)}. {advice}"
        ) from None
    if not hasattr(processor, "image_processor") or not getattr(processor, "image_token", None):
        raise UserError(f"`base_model`: `{model.name}` has no processor for images. Check that it has all its files.")
    # transformers accepts a misspelt setting in silence.
    known = {*processor.image_processor.valid_kwargs.__annotations__, *processor.to_dict(), "backend", "use_fast"}
    for name in settings.keys() - known:
        advice = did_you_mean(name, known) or " Remove it."
        raise UserError(f"`processor_kwargs.{name}`: {type(processor).__name__} has no such setting.{advice}")
    return processor


def processors_template(source: str, revision: str | None) -> str | None:
    """Older multimodal models keep the chat template with the processor, where the tokenizer does not look."""
    with suppress(OSError, ValueError):
        template = ProcessorMixin.get_processor_dict(source, revision=revision)[0].get("chat_template")
        return template if isinstance(template, str) else None
    return None


def sample_image() -> Image:
    """For trying a model out. It is neither square nor uniform, so that wrong positions show."""
    picture = Pillow.effect_mandelbrot((96, 64), (-2, -1, 1, 1), 20)
    return Image(encoded(ImageOps.colorize(ImageOps.equalize(picture), "navy", "orange"), "PNG"))
