"""Find the solution in a completion. This never parses the model's code, as hostile code can crash Python's parser."""

import re
import textwrap

from rlcli.data.messages import text_of
from rlcli.rewards.builtin import Completion
from rlcli.rewards.coding.formats import StdinTest, Suite

# A block that the length limit cut off ends with the text.
_BLOCK = re.compile(r"```([^\n`]*)\n(.*?)(?:^[ \t]*```|```[ \t]*(?:</\w+>)?$|\Z)", re.DOTALL | re.MULTILINE)
_PYTHON_LABELS = ("", "python", "python3", "py", "py3")
_DEFINITION = re.compile(r"^(?:(?:async +)?def +|class +|(?=\w+ *=[^=]))(\w+)", re.MULTILINE)
_READS_INPUT = re.compile(r"\binput *\(|= *input\b|\.stdin\b|import .*\bstdin|\bopen\(0|\bfileinput\b|\bos\.read\(")
_UNINDENTED_LINE = re.compile(r"^[^\s#]", re.MULTILINE)
_INDENTED_START = re.compile(r"\s*?^(\t|  )", re.MULTILINE)


def solution_in(completion: Completion, prompt: Completion, suite: Suite) -> str:
    text = _without_thinking(_last_reply(completion))
    code = _last_solution(text, suite)
    if suite.stub and isinstance(prompt, str) and suite.entry_point not in _DEFINITION.findall(code):
        # The completion continues the prompt's function, and a base model then writes on past its end.
        body = text if _INDENTED_START.match(text) else textwrap.indent(code, "    ")
        return f"{prompt.rstrip()}\n{_UNINDENTED_LINE.split(body, maxsplit=1)[0]}"
    return code


def _last_reply(completion: Completion) -> str:
    """The model's own last words. Code that a tool or a user showed it is not its solution."""
    if isinstance(completion, str):
        return completion
    replies = [text_of(message) for message in completion if message.get("role") == "assistant"]
    return next(filter(str.strip, reversed(replies)), "")


def _without_thinking(text: str) -> str:
    """The template may have written the opening tag, and the length limit may have come before the closing one."""
    return text.rpartition("</think>")[2].partition("<think>")[0]


def _last_solution(text: str, suite: Suite) -> str:
    """A reply often ends with an example of use or of output, so the last block is only the last resort."""
    blocks = [textwrap.dedent(code) for label, code in _BLOCK.findall(text) if label.strip().lower() in _PYTHON_LABELS]
    if not blocks:
        return textwrap.dedent(text).strip()
    if isinstance(suite.tests[0], StdinTest):
        solutions = list(filter(_READS_INPUT.search, blocks)) or [block for block in blocks if "print(" in block]
    else:
        wanted = suite.wanted_names()
        solutions = [block for block in blocks if wanted.intersection(_DEFINITION.findall(block))]
    return (solutions or blocks)[-1]
