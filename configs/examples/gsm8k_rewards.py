"""A transform and three rewards for GSM8K (Cobbe et al., arXiv 2110.14168)."""

import re

INSTRUCTION = "Reason step by step, then give the final number as <answer>42</answer>."
ANSWER = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def transform(cfg, **kwargs):
    def to_prompt(row):
        messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": row["question"]}]
        return {"prompt": messages, "answer": row["answer"].rpartition("####")[2].strip()}

    return to_prompt, {"remove_columns": ["question"]}


def answer_format(completions, **kwargs):
    return [float(len(ANSWER.findall(completion[0]["content"])) == 1) for completion in completions]


def integer(completions, **kwargs):
    return [float(bool(re.fullmatch(r"-?\d+", final_answer(completion)))) for completion in completions]


def correctness(completions, answer, **kwargs):
    """The answer must hold just the right number, or a list of guesses would pay."""
    return [
        float(numbers_in(final_answer(completion)) == numbers_in(expected))
        for completion, expected in zip(completions, answer, strict=True)
    ]


def final_answer(completion):
    return "".join(ANSWER.findall(completion[0]["content"])[-1:]).strip()


def numbers_in(text):
    return [float(number.replace(",", "")) for number in NUMBER.findall(text)]
