"""The warm start's stream. Its episodes are written out from the data, so nothing is sampled or scored."""

from dataclasses import replace
from typing import Any

from rlcli.config.specs import StreamSpec
from rlcli.data.example_set import ExampleSet
from rlcli.data.order import Order
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.types import Batch


class ExampleStream:
    """Its methods mean what those of `Stream` do."""

    def __init__(self, examples: ExampleSet, spec: StreamSpec, per_step: int) -> None:
        self._examples = examples
        # With the order of RL, that would begin on the very rows whose answers the model has seen the most.
        self._order = Order(examples.tasks, derive_seed(spec.seed, Purpose.EXAMPLES, 0), spec.shuffles)
        self._per_step = per_step
        self._position = 0

    def next_batch(self, steps_done: int) -> Batch:
        places = range(self._position, self._position + self._per_step)
        groups = [replace(self._examples[self._order.index_at(place)], place=place) for place in places]
        return Batch(groups, metrics={"epoch": places.stop / len(self._examples)})

    def consume(self, batch: Batch) -> None:
        self._position += len(batch.groups)

    def state(self, steps_done: int) -> dict[str, Any]:
        return {"position": self._position, "groups": []}

    def restore(self, state: dict[str, Any]) -> None:
        self._position = state["position"]
