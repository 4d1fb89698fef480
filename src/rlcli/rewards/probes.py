"""Made-up completions to try rewards on: right and wrong, in the usual formats, and as a sampler would give them."""

import json
import math
import re
from collections.abc import Sequence
from itertools import cycle, islice

from transformers import PreTrainedTokenizerBase

from rlcli.config.sections import TrlConfig
from rlcli.data.records import cell_text
from rlcli.data.renderer import CompletionDecoder
from rlcli.types import Group, Prompt, Rollout

ANSWER_COLUMN = re.compile("answer|solution|label|target|truth|expected|gold|reference|output", re.IGNORECASE)
LONGEST_VALUE = 4000


def probe_rollouts(
    prompt: Prompt, tokenizer: PreTrainedTokenizerBase, decoder: CompletionDecoder, settings: TrlConfig
) -> list[Rollout]:
    """Each goes through the tokenizer and back, so it loses and keeps what a sampled one would."""
    rendered = str(tokenizer.decode(prompt.ids))
    opened = re.search(r"<\w+>(?=\s*$)", rendered)  # A template may write `<think>` for the model.
    rollouts = []
    for text in dict.fromkeys(_texts(prompt, rendered)):
        ids = tokenizer.encode(text.removeprefix(opened[0] if opened else ""), add_special_tokens=False, verbose=False)
        ids = [*ids, *sorted(decoder.end_ids)[:1]][: settings.max_completion_length]
        end = next((end for end in range(1, len(ids) + 1) if decoder.has_ended(ids[:end])), None)
        if ids:
            rollouts.append(Rollout(ids[:end], None, "stop" if end else "length", text=decoder.text(ids[:end])))
    return rollouts


def in_groups(prompt: Prompt, rollouts: Sequence[Rollout], size: int) -> dict[int, Group]:
    """Whole groups, filled up with repeats."""
    endless = cycle(rollouts)
    return {number: Group(prompt, list(islice(endless, size))) for number in range(math.ceil(len(rollouts) / size))}


def _texts(prompt: Prompt, rendered: str) -> list[str]:
    plain = {name: value for name, value in prompt.columns.items() if isinstance(value, str | int | float)}
    likeliest_first = sorted(plain, key=lambda name: not ANSWER_COLUMN.search(str(name)))
    values = [cell_text(plain[name])[-LONGEST_VALUE:].encode(errors="replace").decode() for name in likeliest_first[:3]]
    answer = values[0].rpartition("####")[2].strip() if values else "42"
    asked_for = dict.fromkeys(re.findall(r"</(\w{2,})>", rendered))
    return [
        f"The answer is {answer}.",
        answer,
        "-987.5",
        "",
        "Sorry, I do not know.",
        f"<think>Let me see.</think> <answer>{answer}</answer>",
        f"<think>\nLet me see.\n</think>\n<answer>\n{answer}\n</answer>",
        f"<reasoning>\nLet me see.\n</reasoning>\n<answer>\n{answer}\n</answer>\n",
        *(["".join(f"<{tag}>{answer}</{tag}>" for tag in list(asked_for)[:8])] if asked_for else []),
        f"Step 1: add 1,200 and 3/4.\nStep 2: so it is $\\boxed{{{answer}}}$.\n#### {answer}",
        json.dumps({"answer": answer}),
        f"```python\nprint({answer!r})\n```",
        'Wait, no: é 日本 ( { " \\ ... ' * 40,
        *values,
    ]
