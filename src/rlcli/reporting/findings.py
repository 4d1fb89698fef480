"""What the diagnosis says of each fault, and how to go on from before one that has spoiled the weights."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from rlcli.config.specs import ReportSpec
from rlcli.reporting.logs import RESOLVED_CONFIG

MESSAGES = {
    "no signal": "{how_many} a signal, because all completions of a prompt score the same. The task may be too hard or "
    "too easy, or a reward may be broken. Read the rollouts, raise `trl.num_generations`, add a `warm_start`, or "
    "{last_resort}.",
    "signal lost": "the correction for sampler mismatch takes away over {limit:.0%} of the signal. Use "
    "`trl.vllm_importance_sampling_mode: token_truncate`, the trainer's precision in `vllm.dtype`, and fewer "
    "`rollout.async_steps`.",
    "no update": "every update of the last {steps} steps was skipped, so nothing is learned. The warnings above say "
    "whether a gradient was not finite, or an `objective.early_stop_` limit was passed.",
    "unscored": "the reward `{name}` scored no completion of {groups} groups. Check why it returns None or NaN.",
    "flat": "the reward `{name}` has not varied within any of {groups} groups, so it has taught nothing. Check it with "
    "`rlcli pilot`, or make it easier or harder to earn.",
    "died": "the reward `{name}` has collapsed, beginning at step {since}: every completion since has got {now:.3g}. "
    "Unless the reward itself has broken, lower `learning_rate`, or raise `trl.beta`.",
    "no calls": "no tool was called in {steps} steps, so their use is not being learned. Ask for them in "
    "`system_prompt`, show a call in the prompt, or add a `warm_start` on examples with calls.",
    "calls fail": "every tool call of {steps} steps has failed. Read the errors in the rollouts, and check the tools.",
    "all masked": "every completion was cut off and masked, so nothing is learned. Raise `trl.max_completion_length`, "
    "or turn off `trl.mask_truncated_completions`.",
    "cut off": "{share:.0%} of completions reach the length limit, so rewards judge unfinished text. Raise "
    "`trl.max_completion_length`, end them with `rollout.stop`, or add `rlcli.rewards.length`.",
    "length": "completions have grown from {start:.0f} to {now:.0f} tokens, without earning more or by running into "
    "the limit. Check that no reward pays for length, or add `rlcli.rewards.length`.",
    "entropy": "entropy has collapsed from {start:.2f} to {now:.2f}, so the model hardly explores. Lower "
    "`learning_rate`, or raise `trl.entropy_coef`, `trl.epsilon_high` or `trl.beta`.",
    "kl": "the KL from the reference has run away to {now:.1f} per token. Lower `learning_rate`, raise `trl.beta`, or "
    "have it steered with `objective.adaptive_kl: {{target: 0.1}}`. That key's own default target of 6 would lower it.",
    "conflict": "`{rising}` is improving while `{name}` gets worse ({start:.3g} to {now:.3g}). The model may be gaming "
    "the first. Read the rollouts, and shift `trl.reward_weights`.",
    "evaluation": "the held-out reward has fallen from {best:.3g} at step {step} to {now:.3g}{contrast}. Use an "
    "earlier checkpoint, more varied data, a lower `learning_rate` or a higher `trl.beta`.",
    "collapse": "{what} has collapsed from {high:.3g} to {low:.3g}, beginning at step {since}.{caveat} Lower "
    "`learning_rate`, or raise `trl.beta`.",
    "hacked": "the model is gaming `{reward}`: since step {since}, more and more completions {look} ({start:.0%} to "
    "{now:.0%}), and it pays for that ({before:.3g} to {after:.3g}). {remedy}. `rlcli pilot` audits it.",
    "aftermath": "after the collapse, more and more completions {look} ({start:.0%} to {now:.0%}). `{reward}` still "
    "pays for that ({before:.3g} to {after:.3g}), which may keep the model from recovering.",
    "degenerate": "since step {since}, more and more completions {look} ({start:.0%} to {now:.0%}), although no "
    "reward pays for that. Lower `learning_rate`, or raise `trl.beta`.",
}
TOO_FAST = ("collapse", "died", "degenerate", "evaluation")  # For these, the way on has a lower learning rate.


@dataclass
class Finding:
    kind: str
    first_step: int
    last_step: int
    message: str
    last_good_step: int | None = None  # If the fault has spoiled the weights, and no other finding goes further back.


def checkpoint_steps(folder: Path) -> list[int]:
    names = (state.parent.name.removeprefix("checkpoint-") for state in folder.glob("checkpoint-*/state.json"))
    return sorted(int(name) for name in names if name.isdecimal())


def last_good_checkpoint(finding: Finding, folder: Path) -> Path | None:
    steps = [step for step in checkpoint_steps(folder) if step <= (finding.last_good_step or 0)]
    return folder / f"checkpoint-{steps[-1]}" if steps else None


def way_on(finding: Finding, folder: Path, spec: ReportSpec | None) -> tuple[str, str]:
    """A sentence and the command that it leads to, or nothing. The new run gets its own folder, so nothing is lost."""
    if finding.last_good_step is None or spec is None:
        return "", ""
    folder = folder.absolute()
    words = ["rlcli", "train", str(folder / RESOLVED_CONFIG)]
    if checkpoint := last_good_checkpoint(finding, folder):
        sentence = f"The last good checkpoint is {checkpoint.name}. To go on from there"
        words += ["--resume-from-checkpoint", str(checkpoint)]
    else:
        sentence = "No checkpoint is from before that: see `save_steps` and `save_total_limit`. To start again"
    if finding.kind in TOO_FAST:
        words += ["--learning-rate", f"{spec.settings['learning_rate'] / 5:.2g}"]
    else:
        sentence += " with the reward mended"
    return f"{sentence}:", shlex.join([*words, "--output-dir", f"{folder}-retry"])
