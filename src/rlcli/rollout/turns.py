"""Let completions call tools and go on. Every turn stays in the token ids that were sampled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

from rlcli.config.schema import Config
from rlcli.data.renderer import CompletionDecoder
from rlcli.data.tool_formats import ToolFormat
from rlcli.sampling.protocol import Request, Sample
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.tools.toolbox import Result, Toolbox
from rlcli.types import Group, Message, Metrics, Rollout


@dataclass
class _Episode:
    prompt: list[int]
    group_seed: int
    seed: int
    rollout: Rollout
    messages: list[Message]
    loss_mask: list[int]
    calls: int = 0


class ToolTurns:
    def __init__(self, toolbox: Toolbox, tool_format: ToolFormat, text: CompletionDecoder, config: Config) -> None:
        self._toolbox = toolbox
        self._format = tool_format
        self._text = text
        self._max_calls = config.rollout.max_tool_calls
        self._max_length = config.trl.max_completion_length

    def play_out(self, groups: Sequence[Group], sample: Sample) -> Metrics:
        """The rollouts hold their first turn. Each grows until it calls no tool, or runs out of calls or tokens."""
        episodes = [
            _Episode(
                group.prompt.ids, group.seed, derive_seed(group.seed, Purpose.TURNS, number), r, [], [1] * len(r.ids)
            )
            for group in groups
            for number, r in enumerate(group.rollouts)
        ]
        results: list[Result] = []
        asking = [episode for episode in episodes if self._ends_with_calls(episode, episode.rollout.ids)]
        while asking:
            answers = self._answers(asking)
            results += [result for some in answers for result in some]
            waiting = [episode for episode, some in zip(asking, answers, strict=True) if self._tell(episode, some)]
            turns = sample([self._request(episode) for episode in waiting]) if waiting else []
            for episode, [turn] in zip(waiting, turns, strict=True):
                self._extend(episode, turn, is_sampled=True)
            asking = [e for e, [turn] in zip(waiting, turns, strict=True) if self._ends_with_calls(e, turn.ids)]
        for episode in episodes:
            episode.rollout.messages, episode.rollout.loss_mask = episode.messages, episode.loss_mask
        return {
            "tools/call_frequency": len(results) / len(episodes),
            "tools/failure_frequency": fmean(result.is_error for result in results) if results else 0.0,
        }

    def _ends_with_calls(self, episode: _Episode, turn: list[int]) -> bool:
        message = self._format.parse(episode.prompt + episode.rollout.ids[: -len(turn)], turn, self._text)
        episode.messages.append(message)
        may_call = episode.rollout.finish_reason == "stop" and episode.calls < self._max_calls
        return may_call and bool(message.get("tool_calls"))

    def _answers(self, episodes: list[_Episode]) -> list[list[Result]]:
        """All episodes' calls run side by side."""
        asked = [[call["function"] for call in episode.messages[-1]["tool_calls"]] for episode in episodes]
        allowed = [calls[: self._max_calls - episode.calls] for episode, calls in zip(episodes, asked, strict=True)]
        results = iter(self._toolbox.run([call for calls in allowed for call in calls]))
        return [
            [
                *islice(results, len(made)),
                *(Result.error(call["name"], "No calls are left.") for call in calls[len(made) :]),
            ]
            for calls, made in zip(asked, allowed, strict=True)
        ]

    def _tell(self, episode: _Episode, results: list[Result]) -> bool:
        """Add the results, unless they leave no room for a reply."""
        episode.calls += len(results)
        messages = [{"role": "tool", "name": result.tool, "content": result.text} for result in results]
        ids = self._format.encode_results(messages, self._text)
        if len(episode.rollout.ids) + len(ids) >= self._max_length:
            episode.rollout.finish_reason = "length"
            return False
        episode.messages += messages
        self._extend(episode, Rollout(ids, None, "stop"), is_sampled=False)
        return True

    def _request(self, episode: _Episode) -> Request:
        ids = episode.rollout.ids
        seed = derive_seed(episode.seed, Purpose.TURNS, len(ids))
        return Request(episode.prompt + ids, 1, seed, self._max_length - len(ids), continues=episode.group_seed)

    def _extend(self, episode: _Episode, part: Rollout, is_sampled: bool) -> None:
        rollout, count = episode.rollout, len(part.ids)
        if rollout.sampler_logprobs is not None:
            rollout.sampler_logprobs += part.sampler_logprobs or [math.nan] * count
        if rollout.candidates is not None:
            rollout.candidates += part.candidates or [[] for _ in part.ids]
        rollout.ids += part.ids
        rollout.text += self._text.text(part.ids) if is_sampled else self._text.whole_text(part.ids)
        rollout.finish_reason = part.finish_reason
        episode.loss_mask += [int(is_sampled)] * count
