"""The weights of loss terms that are steered from one update to the next."""

from dataclasses import dataclass

from rlcli.config.specs import AdaptiveEntropySpec

MAX_KL_ERROR = 0.2


def adapted_beta(beta: float, kl: float, completions: int, target: float, horizon: float) -> float:
    """The controller of Ziegler et al. (arXiv 1909.08593). However short the horizon, beta stays positive."""
    error = min(max(kl / target - 1, -MAX_KL_ERROR), MAX_KL_ERROR)
    factor = 1 + error * completions / horizon
    return beta * (factor if factor > 0 else 0.5)


@dataclass
class EntropyControl:
    """The weight of the entropy bonus. With a `spec` it is steered, as in TRL."""

    coefficient: float
    spec: AdaptiveEntropySpec | None
    is_low: bool = False  # The last update's entropy was at or under the target.

    @property
    def weight(self) -> float:
        return self.coefficient if self.is_low or not self.spec else 0.0

    def observe(self, entropy: float) -> None:
        if spec := self.spec:
            self.is_low = entropy <= spec.entropy_target
            if self.is_low:
                self.coefficient = min(self.coefficient + spec.entropy_coef_delta, spec.entropy_coef_max)
            else:
                self.coefficient = max(self.coefficient - spec.entropy_coef_delta, spec.entropy_coef_min)
