"""Load the tokenizer, with the config's special tokens and chat template."""

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from rlcli.config.axolotl.templates import FALLBACK_PREFIX, template_files, unknown_template
from rlcli.config.specs import TokenizerSpec
from rlcli.system.errors import UserError, first_line


def load_tokenizer(spec: TokenizerSpec) -> PreTrainedTokenizerBase:
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            spec.search.locate(spec.name), revision=spec.revision, trust_remote_code=spec.trust_remote_code
        )
    except (OSError, ValueError) as error:
        cause = f"cannot load a tokenizer from `{spec.name}`: {first_line(error)}"
        raise UserError(f"`{spec.key}`: {cause}. Check the folder or Hub id.") from None

    named = dict(spec.special_tokens)
    additional = named.pop("additional_special_tokens")
    tokenizer.add_special_tokens(named)
    tokenizer.add_tokens(additional, special_tokens=True)
    tokenizer.add_tokens(list(spec.tokens))
    tokenizer.chat_template = _chat_template(spec, tokenizer.chat_template)
    return tokenizer


def _chat_template(spec: TokenizerSpec, own: str | None) -> str | None:
    if text := spec.chat_template_jinja:
        if file := spec.search.find(text):
            try:
                return file.read_text(encoding="utf-8-sig")
            except (OSError, ValueError) as error:
                raise UserError(f"`chat_template_jinja`: {first_line(error)}. Give a UTF-8 file.") from None
        if "{" not in text:
            raise UserError(f"`chat_template_jinja`: there is no file `{text}`. Give a file or a template.")
        return text
    name = spec.chat_template
    if name == "tokenizer_default" and not own:
        raise UserError("`chat_template`: this tokenizer has no template. Name one, such as `chatml`.")
    if name is None or name in ("tokenizer_default", "jinja"):
        return own
    if problems := list(unknown_template(name)):
        raise UserError(*problems)
    if own and name.startswith(FALLBACK_PREFIX):
        return own
    return template_files()[name.removeprefix(FALLBACK_PREFIX)].read_text(encoding="utf-8")
