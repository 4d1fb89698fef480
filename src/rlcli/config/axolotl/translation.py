"""Bring a config written for Axolotl into the schema's terms. DeepSpeed's stages and FSDP1's keys become FSDP2's."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlcli.config.axolotl.tables import ADAMW_VARIANTS, KERNEL_PLUGINS, OFF_VALUES, REFUSED, RENAMED, WITHOUT_EFFECT
from rlcli.config.origin import COMMAND_LINE, dotted, key_path, section_of
from rlcli.config.yaml_file import MAX_BYTES, KeyPath


@dataclass
class Draft:
    data: dict[Any, Any]
    places: dict[KeyPath, str]
    folders: list[Path]
    without_effect: list[str] = field(default_factory=list)
    for_transforms: dict[KeyPath, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def get(self, key: str) -> Any:
        path = key_path(key)
        return section_of(self.data, path).get(path[-1])

    def take(self, key: str) -> Any:
        path = key_path(key)
        return section_of(self.data, path).pop(path[-1], None)

    def offer(self, key: str, value: Any, source: str) -> None:
        """Set one of our keys from Axolotl's `source`, unless it is set already. A flag wins over the file."""
        path, place = key_path(key), self.places.get(key_path(source))
        is_stronger = place == COMMAND_LINE and self.places.get(path) != COMMAND_LINE
        if self.get(key) is not None and not is_stronger:
            if self.get(key) != value:
                self.without_effect.append(source)
            return
        if len(path) > 1 and self.data.get(path[0]) is None:
            self.data[path[0]] = {}
        section_of(self.data, path)[path[-1]] = value
        if place:  # So that a bad value is reported where it was written.
            self.places[path] = place


def translate(data: Mapping[Any, Any], places: Mapping[KeyPath, str], folders: list[Path]) -> Draft:
    draft = Draft(_unshared(data), dict(places), folders)
    for theirs, ours in RENAMED.items():
        if (value := draft.take(theirs)) is not None:
            draft.offer(ours, value, theirs)
    for convert in (_fsdp, _deepspeed, _model, _optimizer, _evaluation, _async_rollouts, _loss, _plugins, _ray):
        convert(draft)
    for key in _keys_without_effect(draft):
        if (value := draft.take(key)) is not None and "[" in key:
            draft.for_transforms[key_path(key)] = value
        elif value:
            draft.without_effect.append(key)
    for key, advice in REFUSED.items():
        value = draft.take(key)
        is_off = value is None or value == OFF_VALUES.get(key) or (not value and OFF_VALUES.get(key) is not True)
        if not is_off:
            draft.problems.append(f"`{key}` is not supported, and ignoring it would change the result. {advice}.")
    if keys := ", ".join(map(dotted, draft.for_transforms)):
        draft.notes.insert(0, f"No effect unless a transform reads it: {keys}.")
    if keys := ", ".join(sorted(set(draft.without_effect))):
        draft.notes.insert(0, f"No effect in rlcli: {keys}.")
    return draft


def _unshared(value: Any) -> Any:
    """A copy in which YAML's aliases are separate values."""
    if isinstance(value, Mapping):
        return {key: _unshared(item) for key, item in value.items()}
    return [_unshared(item) for item in value] if isinstance(value, list) else value


def _keys_without_effect(draft: Draft) -> Iterator[str]:
    for key in WITHOUT_EFFECT:
        section, _, name = key.partition(".")
        if section != "datasets":
            yield key
            continue
        for data_key in ("datasets", "test_datasets", "warm_start.datasets"):
            if isinstance(entries := draft.get(data_key), list):
                yield from (f"{data_key}[{index}].{name}" for index in range(len(entries)))


def _model(draft: Draft) -> None:
    if draft.take("load_in_4bit"):
        if not draft.get("adapter"):
            draft.problems.append("`load_in_4bit` cannot train all weights. Set `adapter: qlora`.")
        elif draft.get("adapter") == "lora":
            draft.data["adapter"] = "qlora"
            draft.notes.append("`load_in_4bit` with `adapter: lora` runs as `adapter: qlora`.")
    if attention := draft.take("attn_implementation"):
        draft.offer("flash_attention", "flash" in str(attention) or attention == "varlen", "attn_implementation")
    if draft.get("gradient_checkpointing") in ("offload", "offload_disk", "unsloth"):
        draft.data["gradient_checkpointing"] = True
        draft.notes.append("`gradient_checkpointing` is on, and offloads nothing.")
    if draft.take("base_model_config") not in (None, "", draft.get("base_model")):
        draft.problems.append("`base_model_config` must be `base_model`. Save the weights with that config.")


def _optimizer(draft: Draft) -> None:
    if (name := draft.get("optimizer")) in ADAMW_VARIANTS:
        draft.data["optimizer"] = "adamw_torch_fused"
        draft.notes.append(f"`optimizer`: {name} runs as torch's AdamW, with 8 bytes of state per trained parameter.")
    if ratio := draft.take("cosine_min_lr_ratio"):
        if draft.get("lr_scheduler") in (None, "cosine"):
            draft.data["lr_scheduler"] = "cosine_with_min_lr"
            draft.offer("lr_scheduler_kwargs.min_lr_rate", ratio, "cosine_min_lr_ratio")
        else:
            draft.without_effect.append("cosine_min_lr_ratio")


def _evaluation(draft: Draft) -> None:
    for key in ("eval_strategy", "evaluation_strategy"):
        strategy = draft.take(key)
        if strategy == "epoch":
            draft.offer("evals_per_epoch", 1, key)
        elif strategy in ("no", False):  # YAML reads a bare `no` as false.
            draft.offer("eval_on_start", False, key)
        elif strategy not in (None, "steps"):
            draft.problems.append(f"`{key}` should be 'no', 'steps' or 'epoch'.")


def _async_rollouts(draft: Draft) -> None:
    depth = draft.take("trl.prefetch_depth")
    if draft.take("trl.async_prefetch"):
        draft.offer("rollout.async_steps", depth or 1, "trl.prefetch_depth" if depth else "trl.async_prefetch")
    elif depth:
        draft.without_effect.append("trl.prefetch_depth")


def _loss(draft: Draft) -> None:
    if draft.take("trl.score_centering"):  # The switch of TRL's async trainer.
        draft.offer("trl.loss_type", "score_centering", "trl.score_centering")


def _plugins(draft: Draft) -> None:
    plugins = draft.take("plugins") or []
    names = [str(name) for name in (plugins if isinstance(plugins, list) else [plugins])]
    if others := [name for name in names if not name.endswith(KERNEL_PLUGINS)]:
        draft.problems.append(f"`plugins`: rlcli cannot run `{others[0]}`, which may change the result. Remove it.")
    elif names:
        draft.without_effect.append("plugins")


def _ray(draft: Draft) -> None:
    if draft.take("use_ray"):
        draft.offer("launcher", "ray", "use_ray")
        draft.notes.append("`use_ray` runs as `launcher: ray`, where --num-processes gives the number of workers.")


def _fsdp(draft: Draft) -> None:
    if isinstance(section := draft.get("fsdp_config"), dict):
        draft.data["fsdp_config"] = {str(key).removeprefix("fsdp_"): value for key, value in section.items()}
        for key in section:
            if place := draft.places.get(("fsdp_config", key)):
                draft.places["fsdp_config", str(key).removeprefix("fsdp_")] = place
    for key in ("fsdp_config.sharding_strategy", "fsdp"):
        if words := str(draft.take(key) or "").lower():
            draft.offer("fsdp_config.reshard_after_forward", not re.search("shard_grad_op|no_shard", words), key)
            if "offload" in words:
                draft.offer("fsdp_config.offload_params", True, key)


def _deepspeed(draft: Draft) -> None:
    if not (given := draft.take("deepspeed")):
        return
    try:
        settings = given if isinstance(given, dict) else _read(str(given), draft.folders)
        zero = settings.get("zero_optimization") or {}
        stage = int(zero.get("stage", 0))
        offloads = any(
            (zero.get(key) or {}).get("device") in ("cpu", "nvme") for key in ("offload_optimizer", "offload_param")
        )
        overruled = _overruled(settings)
    except (OSError, ValueError, TypeError, AttributeError, RecursionError, OverflowError) as error:
        draft.problems.append(f"`deepspeed`: cannot tell its ZeRO stage: {error}. Use `fsdp_config` instead.")
        return
    if overruled:
        draft.problems.append(
            f"`deepspeed` sets its own `{overruled}`, which rlcli would ignore. Remove that block from it, and use "
            "`optimizer`, `learning_rate` and `lr_scheduler`."
        )
    ours = "replicated weights"
    if stage:
        draft.offer("fsdp_config.reshard_after_forward", stage == 3, "deepspeed")
        ours = "FSDP2 with CPU offload" if offloads else "FSDP2"
    if offloads:
        draft.offer("fsdp_config.offload_params", True, "deepspeed")
    draft.notes.append(f"`deepspeed`: ZeRO stage {stage} runs as {ours}.")


def _read(name: str, folders: list[Path]) -> Any:
    for folder in folders:
        if (file := folder / name).is_file():
            with file.open("rb") as stream:
                return json.loads(stream.read(MAX_BYTES))
    # Axolotl's own files, such as zero3_bf16_cpuoffload_all.json, are fetched and seldom kept in a repository.
    if stage := re.search(r"(?:zero|stage)[_-]?([0-3])", Path(name).name, re.IGNORECASE):
        device = "cpu" if "offload" in Path(name).name else "none"
        return {"zero_optimization": {"stage": stage[1], "offload_optimizer": {"device": device}}}
    raise FileNotFoundError(f"there is no `{name}`")


def _overruled(settings: dict[str, Any]) -> str | None:
    """The block, if any, with which DeepSpeed would replace the config's own optimiser or schedule."""
    optimizer = settings.get("optimizer") or {}
    follows_config = all(value == "auto" for value in optimizer.get("params", {}).values())
    if not follows_config or not str(optimizer.get("type", "adam")).lower().startswith("adam"):
        return "optimizer"
    return "scheduler" if settings.get("scheduler") else None
