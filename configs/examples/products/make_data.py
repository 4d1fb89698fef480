"""Write the questions, and a few examples of which half use the calculator. The others guess."""

import json
import random
from pathlib import Path


def question(a, b):
    return {"prompt": f"What is {a} * {b}?", "answer": str(a * b)}


def example(a, b, uses_tool):
    messages = [{"role": "user", "content": question(a, b)["prompt"]}]
    if not uses_tool:
        return {"messages": [*messages, {"role": "assistant", "content": str(round(a, -1) * round(b, -1))}]}
    call = {"type": "function", "function": {"name": "calculate", "arguments": {"expression": f"{a} * {b}"}}}
    messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(a * b)}]
    return {"messages": [*messages, {"role": "assistant", "content": str(a * b)}]}


def write(name, rows):
    Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    pairs = random.Random(0).sample([(a, b) for a in range(12, 100) for b in range(a, 100)], 160)
    write("examples.jsonl", (example(*pair, uses_tool=place % 2 == 0) for place, pair in enumerate(pairs[:48])))
    write("questions.jsonl", (question(*pair) for pair in pairs[48:]))
