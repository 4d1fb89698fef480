"""Made-up completions to try rewards on: right and wrong, in the usual formats, and as a sampler would give them."""

import json
import re

from rlcli.data.cells import cell_text
from rlcli.data.renderer import CompletionDecoder, Renderer
from rlcli.types import Completion, Episode, Group, Task, Turn

ANSWER_COLUMN = re.compile("answer|solution|label|target|truth|expected|gold|reference|output", re.IGNORECASE)
LONGEST_VALUE = 4000


def probe_group(task: Task, renderer: Renderer, decoder: CompletionDecoder, max_length: int) -> Group:
    """Each text goes through the tokenizer and back, so it loses and keeps what a sampled one would."""
    prompt, tokenizer = renderer.render(task), renderer.tokenizer
    rendered = str(tokenizer.decode(prompt.ids))
    opened = re.search(r"<\w+>(?=\s*$)", rendered)  # A template may write `<think>` for the model.
    group = Group(task)
    for text in dict.fromkeys(_texts(task, rendered)):
        ids = tokenizer.encode(text.removeprefix(opened[0] if opened else ""), add_special_tokens=False, verbose=False)
        ids = [*ids, *sorted(decoder.end_ids)[:1]][:max_length]
        if ids := decoder.up_to_end(ids):
            completion = Completion(ids, None, decoder.stop_reason(ids))
            group.episodes.append(Episode([Turn(prompt, completion)], completion.stop_reason, decoder.text(ids)))
    return group


def _texts(task: Task, rendered: str) -> list[str]:
    plain = {name: value for name, value in task.columns.items() if isinstance(value, str | int | float)}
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
