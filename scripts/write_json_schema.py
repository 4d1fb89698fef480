"""Rewrite docs/config.schema.json, the schema for editors. It has Axolotl's keys too."""

import json
from pathlib import Path
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

from rlcli.config.axolotl.tables import ADAMW_VARIANTS, CONVERTED, REFUSED, RENAMED, WITHOUT_EFFECT
from rlcli.config.schema import Config

FILE = Path(__file__).parents[1] / "docs/config.schema.json"
ONE_OR_SEVERAL = (
    "stop",
    "data_files",
    "reward_funcs",
    "tools",
    "servers",
    "search_paths",
    "tokens",
    "lora_modules_to_save",
)
BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
# Forms that validators turn into the schema's own.
OTHER_FORMS: dict[str, dict[str, Any]] = {
    **{
        key: {"enum": [0, -1]}
        for key in (
            "max_steps",
            "early_stopping_patience",
            "eval_steps",
            "evals_per_epoch",
            "save_steps",
            "saves_per_epoch",
        )
    },
    "scale_rewards": {"type": "boolean"},
    "adaptive_kl": {"type": "boolean"},
    "save_strategy": {"const": False},
    "optimizer": {"enum": ADAMW_VARIANTS},
    "gradient_checkpointing": {"enum": ["offload", "offload_disk"]},
}


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    schema: dict[str, Any] = _with_standard_bounds(Config.model_json_schema(schema_generator=_Generator))
    definitions = schema["$defs"]
    for section in (schema, *definitions.values()):
        section["properties"] = {name: _as_written(name, key) for name, key in section["properties"].items()}
    sections = {"": schema, "trl": definitions["TrlConfig"], "vllm": definitions["VllmConfig"]}
    sections |= {"datasets": definitions["DatasetConfig"], "fsdp_config": definitions["FsdpConfig"]}
    for key, meaning in _axolotl_keys().items():
        section_name, _, name = key.rpartition(".")
        if section_name in sections:
            sections[section_name]["properties"].setdefault(name, {"description": meaning})
    schema["anyOf"] = [{"required": schema.pop("required")}, {"required": ["warm_start"]}, {"required": ["teacher"]}]
    for section_name, key in (("rollout", "environment"), ("rollout", "agent"), ("trl", "environment_factory")):
        schema["anyOf"].append({"required": ["rl", section_name], "properties": {section_name: {"required": [key]}}})
    schema["required"] = ["base_model"]
    definitions["FsdpConfig"]["patternProperties"] = {"^fsdp_": {}}
    for name in ("RewardConfig", "ToolConfig", "PlayerConfig", "FactoryConfig"):
        definitions[name]["type"] = ["object", "string"]
    return {"$schema": GenerateJsonSchema.schema_dialect, **schema, "title": "rlcli config"}


def _as_written(name: str, key: dict[str, Any]) -> dict[str, Any]:
    annotations = {word: key.pop(word) for word in ("description", "default") if word in key}
    forms = [form for form in key.get("anyOf", [key]) if form != {"type": "null"}]
    forms += [{"type": "string"}] if name in ONE_OR_SEVERAL else []
    return {**annotations, "anyOf": [*forms, *([OTHER_FORMS[name]] if name in OTHER_FORMS else []), {"type": "null"}]}


def _with_standard_bounds(node: Any) -> Any:
    """Behind a validator, pydantic leaves bounds under its own names."""
    if isinstance(node, dict):
        return {BOUNDS.get(word, word): _with_standard_bounds(value) for word, value in node.items()}
    return [_with_standard_bounds(item) for item in node] if isinstance(node, list) else node


def _axolotl_keys() -> dict[str, str]:
    return (
        dict.fromkeys(WITHOUT_EFFECT, "Axolotl's key. No effect in rlcli.")
        | dict.fromkeys(CONVERTED, "Axolotl's key. rlcli translates it.")
        | {theirs: f"Another name for `{ours}`." for theirs, ours in RENAMED.items()}
        | {key: f"Refused unless it is off. {advice}." for key, advice in REFUSED.items()}
    )


if __name__ == "__main__":
    FILE.write_text(json.dumps(json_schema(), indent=1) + "\n")
