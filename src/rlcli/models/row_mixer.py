"""How the tokens of a packed row see each other, in every kind of layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from rlcli.models.attention import Convolve, Scan
from rlcli.models.kernels import Kernel, LayerOptions, Sequences, causal_mask, dense_kernel, for_every_head, sdpa_kernel
from rlcli.models.recomputing import recomputable
from rlcli.models.recurrence import RowScan, branch_by_branch_scan, convolve_row
from rlcli.models.rows import Row, Tokens
from rlcli.parallel.context import RowSlice


@dataclass(frozen=True)
class Kernels:
    attention: Kernel
    scan: RowScan = branch_by_branch_scan
    fuses: bool = False  # As `models/fusion.py` does.
    compiles: bool = False


class RowMixer:
    """For one pass. Its masks go with it: a step holds all its rows, and masks are quadratic."""

    def __init__(self, row: Row, tokens: Tokens, kernels: Kernels) -> None:
        self._row = row
        self._image_spans = tokens.image_spans
        self._kernels = kernels
        self._by_chunk = {0: (replace(row.sequences, _masks={}), row.key_index)}
        self._dense_masks: dict[tuple[int, int | None], Tensor] = {}

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        kernel, chunk = self._kernels.attention, options.chunk or 0
        if chunk not in self._by_chunk:
            self._by_chunk[chunk] = self._row.in_chunks(chunk)
        sequences, keys = self._by_chunk[chunk]
        if sequences.are_padded and kernel is sdpa_kernel:
            output = dense_kernel(query, key, value, self._dense_mask(chunk, options.window, query.dtype), options)
        else:
            output = _attend_along_paths(kernel, query, key, value, sequences, keys, options)
        if options.sees_whole_images and self._image_spans:
            return self._within_images(output, query, key, value, options)
        return output

    def convolve(self, convolve: Convolve, inputs: Tensor, reach: int) -> Tensor:
        return convolve_row(convolve, inputs, reach, self._row)

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor:
        return self._kernels.scan(scan, inputs, self._row)

    def _within_images(
        self, output: Tensor, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions
    ) -> Tensor:
        """In Gemma an image's tokens also see its later ones. No causal kernel does that, so theirs are done again."""
        output = output.clone()
        for start, span in self._image_spans:
            seen, own = slice(start, span.stop), slice(span.start, span.stop)
            mask = causal_mask(
                len(span), span.stop - start, options.window, query.dtype, query.device, looks_ahead=True
            )
            output[own] = dense_kernel(query[own], key[seen], value[seen], mask, options)
        return output

    def _dense_mask(self, chunk: int, window: int | None, dtype: torch.dtype) -> Tensor:
        """Built on the host, where a new shape costs nothing, and shared by all layers."""
        if (chunk, window) not in self._dense_masks:
            sequences, key_index = self._by_chunk[chunk]
            mask = torch.full((len(self._row.ids), len(self._row.ids)), -torch.inf, dtype=dtype)
            keys = key_index.cpu().split(sequences.key_lengths)
            for queries, own in zip(mask.split(sequences.query_lengths), keys, strict=True):
                queries[:, own] = causal_mask(len(queries), len(own), window, dtype, mask.device)
            self._dense_masks[chunk, window] = mask.to(self._row.ids.device)
        return self._dense_masks[chunk, window]


def _attend_along_paths(
    kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, keys: Tensor, options: LayerOptions
) -> Tensor:
    """Each sequence gets a copy of its path's keys and values, which may be many times the row. No layer keeps it."""
    if kernel is sdpa_kernel and query.is_cuda:  # It would otherwise repeat the copies' heads, and keep those.
        key, value = for_every_head(query, key, value)
    key, value = (recomputable(partial(torch.index_select, dim=0, index=keys), states) for states in (key, value))
    return kernel(query, key, value, sequences, options)


class SlicedMixer(RowMixer):
    """Under context parallelism. Only attention can span the processes."""

    def __init__(self, row: Row, tokens: Tokens, kernels: Kernels, part: RowSlice) -> None:
        super().__init__(row, tokens, kernels)
        self._part = part

    def attend(self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: LayerOptions) -> Tensor:
        attend_to_all = super().attend

        def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if options.sinks is None:
                return attend_to_all(layer, query, key, value, options)
            heads = query.shape[1]
            ours = pad(options.sinks, (0, heads * self._part.group.size()))[heads * self._part.group.rank() :][:heads]
            return attend_to_all(layer, query, key, value, replace(options, sinks=ours))

        return self._part.attend(attend, query, key, value)
