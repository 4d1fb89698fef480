"""Axolotl's named chat templates, as the files that TRL ships."""

from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from rlcli.system.errors import did_you_mean

FALLBACK_PREFIX = "tokenizer_default_fallback_"

ALIASES = {
    "aya": "cohere",
    "deepseek_v3": "deepseekv3",
    "llama3_2_vision": "llama3_2",
    "llava": "llava_next",
    "mistral_v1": "mistral",
    "mistral_v2v3": "mistral_v3",
    "nemotron_h": "nemotron_3_nano",
    "phi_3": "phi3",
    "phi_35": "phi3_5",
    "qwen2_vl": "qwen2_5_vl",
    "qwen3_5": "qwen3_5_think",
    "qwen_25": "qwen2_5",
}
DIFFERENCES = {
    "qwen3": "Axolotl's copy ends the prompt with `<think>`. This one leaves that tag to the model",
    "qwen3_5": "It ends the prompt with `<think>` and one line break, where Axolotl's copy has two",
}
# Of Axolotl's names, only `chatml`, `llama3` and `qwen_25` are known to render a plain chat alike.
UNCOMPARED = {*ALIASES, "cohere", "gemma", "gemma3", "gemma4"} - {"qwen_25", *DIFFERENCES}


def template_files() -> dict[str, Path]:
    """Every template by its name. Finding TRL's folder does not import it."""
    trl = find_spec("trl")
    shipped = Path(trl.origin).with_name("chat_templates").glob("*.jinja") if trl and trl.origin else []
    files = {file.stem: file for file in shipped if not file.stem.endswith("_training")}
    files["chatml"] = Path(__file__).with_name("chatml.jinja")
    return files | {theirs: files[ours] for theirs, ours in ALIASES.items() if ours in files}


def template_note(setting: str | None) -> str | None:
    name = (setting or "").removeprefix(FALLBACK_PREFIX)
    if name not in DIFFERENCES and name not in UNCOMPARED:
        return None
    difference = DIFFERENCES.get(name, "Axolotl has its own copy, which may render differently")
    return f"`chat_template`: `{name}` is TRL's {ALIASES.get(name, name)}.jinja. {difference}."


def unknown_template(setting: str | None) -> Iterator[str]:
    if setting in (None, "tokenizer_default", "jinja"):
        return
    name, names = str(setting).removeprefix(FALLBACK_PREFIX), template_files()
    if name not in names:
        yield (
            f"`chat_template`: there is no template `{name}`.{did_you_mean(name, names)} "
            "Use `tokenizer_default` for the model's own, or give yours in `chat_template_jinja`."
        )
