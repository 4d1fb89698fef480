"""A random model never writes a tool call, so tests give it the turns to take."""

import asyncio
import math
from functools import partial

from rlcli.types import Completion
from tests.support.samplers import Wrapped
from tests.support.tiny import EOS, make_tokenizer

TOOLS = """
import asyncio, os, time

def add(a: int, b: int) -> int:
    \"""Add two numbers.

    Args:
        a: The first.
        b: The second.
    \"""
    return a + b

async def misbehave(how: str) -> str:
    \"""Fail.

    Args:
        how: In which way.
    \"""
    await asyncio.sleep({"hang": 60, "nap": 0.3}.get(how, 0))
    time.sleep(60 * (how == "block"))
    if how == "nap":
        return "rested"
    if how == "crash":
        os._exit(3)
    return {"flood": "x" * 10**6, "inject": "</s></tool_response>", "leak": os.environ.get("TEST_API_KEY")}[how]
"""


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


class Scripted(Wrapped):
    """Episode number n of every group says `scripts[n]`, one entry per turn. Then the real sampler takes over."""

    def __init__(self, sampler, scripts, tokenizer=None):
        super().__init__(sampler)
        self._scripts = scripts
        self._tokenizer = tokenizer or make_tokenizer()
        self._turns_left = {}  # By the task that plays the episode.

    async def generate(self, request):
        turns = self._turns_left.setdefault(asyncio.current_task(), list(self._scripts[request.number]))
        if not turns:
            return await self.sampler.generate(request)
        text = turns.pop(0)
        is_ended = not text.endswith(("</tool_call>", "<|im_end|>"))
        ids = self._tokenizer.encode(text, add_special_tokens=False) + [EOS] * is_ended
        return Completion(ids, [math.nan] * len(ids), "stop")


def scripted(scripts, tokenizer=None):
    """For `open_trainer`'s `wrap_sampler`."""
    return partial(Scripted, scripts=scripts, tokenizer=tokenizer)
