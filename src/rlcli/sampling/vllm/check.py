"""Check that vLLM and the trainer compute the same model: both score the same tokens, and must roughly agree.

`proof.py` shows that the server has the right weights. This shows that it does the right thing with them.
"""

import logging

from rlcli.sampling.vllm.proof import OutOfSync, stale

log = logging.getLogger(__name__)

PROBE_TEXT = "Of 17 apples 9 were sold, so 8 are left.\nWhy is the sky blue? Air scatters light.\ndef f(x): return x"
PROBE_TOKENS = 48

# Mean absolute differences of log-probs.
FLOAT32_START_LIMIT, LOW_PRECISION_START_LIMIT = 0.02, 0.3
NOISE_FACTOR = 5
SMALLEST_LIMIT = 1e-3  # Noise in float32 is too small and too erratic to take a multiple of.


class GapCheck:
    """The first gap, measured before any update, is this run's noise floor."""

    def __init__(self) -> None:
        self._floor: float | None = None
        self._has_warned = False

    def judge(self, gap: float, version: int, is_float32: bool) -> None:
        if self._floor is None:
            limit = FLOAT32_START_LIMIT if is_float32 else LOW_PRECISION_START_LIMIT
            if not gap <= limit:
                raise OutOfSync(
                    f"Before any training, vLLM's log-probs differ from the trainer's by {gap:.3g} (limit {limit}). "
                    "Likely causes: it serves another revision or a quantised copy, `vllm.extra_args` change the "
                    "model, or vLLM computes this architecture differently. `trl.use_vllm: false` avoids all three."
                )
            self._floor = gap
            return
        if gap <= max(NOISE_FACTOR * self._floor, SMALLEST_LIMIT):
            return
        evidence = f"its log-probs differ from the trainer's by {gap:.3g}, where this run's noise is {self._floor:.3g}"
        if is_float32:
            raise stale(version, evidence)
        # In 16 bits the noise grows as a model becomes surer of itself, so this alone must not end a run.
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"vLLM took the weights of step {version}, but {evidence}. Watch `sampler/logprob_gap`.")
