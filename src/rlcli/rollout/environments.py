"""Play an episode with an environment: one that answers each reply, or TRL's kind, whose methods are tools."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from rlcli.config.specs import FACTORY
from rlcli.data.conversation import ChatFormat, TooLong, joined
from rlcli.data.messages import text_of
from rlcli.data.prompts import as_chat
from rlcli.environments.replies import Outcome
from rlcli.rewards.function import Answer, Reward
from rlcli.rewards.scoring import make_call
from rlcli.rollout.dialogue import Dialogue
from rlcli.rollout.play import Speaker, side_by_side
from rlcli.rollout.players import Player
from rlcli.system.errors import UserError
from rlcli.system.text import shortened
from rlcli.tools.toolbox import Tool, Toolbox, ToolResult
from rlcli.types import Episode, Group, Message, Rewards, StopReason
from rlcli.workers.pool import Fork
from rlcli.workers.worker import IMPORT_SECONDS

LONGEST_LAST_OBSERVATION = 4000


@dataclass
class EnvironmentPlayer(Player):
    toolbox: Toolbox | None  # The model may call these tools before each of its replies.

    async def play(self, group: Group, dialogue: Dialogue, process: Fork) -> None:
        task, episode, timeout = group.task, dialogue.episode, self.limits.turn_timeout
        opening = await process.call("reset", self.start_of(group, task.prompt), timeout)
        prompt = joined(as_chat(task.prompt), self.for_the_model(opening), separator="\n\n")
        if not any(message.get("content") for message in prompt):
            raise UserError("the model has nothing to read. Return the task from `reset`, or give the rows a prompt.")
        context = self.opened(episode, self.chat, task, prompt)

        episode.own_rewards = {}
        run_calls = side_by_side(self.toolbox) if self.toolbox else None
        speaker = Speaker(dialogue, self.chat, run_calls, self.limits.max_tool_calls)
        while turn := await speaker.answer(context):
            outcome: Outcome = await process.call("step", self.chat.decoder.text(turn.completion.ids), timeout)
            turn.rewards.update(outcome.rewards)
            _add_to(episode.own_rewards, outcome.rewards)

            news = self.for_the_model(outcome.observation) or [{"role": "user", "content": ""}]
            ending = _ending(dialogue, outcome)
            if not ending:
                try:
                    history = [*prompt, *self.chat.as_text(dialogue.messages)]
                    context = self.chat.after_messages(task, turn, history, news)
                    ending = dialogue.limit_at(context)
                except TooLong:
                    ending = "length"
            if ending:
                episode.stop_reason = ending
                episode.last_observation = shortened("\n".join(map(text_of, news)), LONGEST_LAST_OBSERVATION)
                return
            dialogue.messages += news


def _ending(dialogue: Dialogue, outcome: Outcome) -> StopReason | None:
    was_cut_off = dialogue.episode.turns[-1].completion.stop_reason == "length"
    if was_cut_off and dialogue.is_out_of_tokens:
        return "length"
    return outcome.ending or ("max_turns" if dialogue.is_out_of_turns else None)


def _add_to(totals: Rewards, rewards: Rewards) -> None:
    for name, reward in rewards.items():
        so_far = totals.setdefault(name, None)
        if reward is not None:
            totals[name] = (so_far or 0.0) + reward


@dataclass
class FactoryPlayer(Player):
    toolbox: Toolbox | None
    tools: Sequence[Tool]  # Those of the toolbox.
    live_rewards: Sequence[Reward]  # Those that take `environments`.
    total_steps: int
    _describing: asyncio.Lock = field(default_factory=asyncio.Lock, init=False)

    async def play(self, group: Group, dialogue: Dialogue, process: Fork) -> None:
        task, episode, timeout = group.task, dialogue.episode, self.limits.turn_timeout
        start = self.start_of(group, as_chat(task.prompt))
        if task.player != FACTORY:  # TRL withholds the column that chose it.
            del start.row["environment"]
        opening = await process.call("reset", start, timeout)
        chat = await self._with_its_tools(process)
        prompt = joined(as_chat(task.prompt), self.for_the_model(opening), separator="")
        context = self.opened(episode, chat, task, prompt)

        await Speaker(dialogue, chat, partial(self._run_calls, process, []), max_calls=None).answer(context)

        episode.own_rewards = await process.call("get_reward", None, timeout)
        alone = replace(group, episodes=[self.finished(dialogue)])
        for reward in self.live_rewards:
            if task.is_scored_by(reward.index):
                _record(
                    await process.call("score", make_call(reward, [alone], self.total_steps), timeout), reward, episode
                )

    async def _with_its_tools(self, process: Fork) -> ChatFormat:
        async with self._describing:
            if self.schemas is None:
                self.schemas = await process.call("schemas", None, IMPORT_SECONDS)
        if shared := set(self._methods) & {tool.name for tool in self.tools}:
            raise UserError(f"its method `{min(shared)}` is named like one of `rollout.tools`. Rename one.")
        return self.chat.offering([*(tool.schema for tool in self.tools), *(self.schemas or [])])

    @property
    def _methods(self) -> list[str]:
        return [schema["function"]["name"] for schema in self.schemas or []]

    async def _run_calls(self, process: Fork, of_toolbox: list[str], calls: list[Message]) -> list[ToolResult]:
        """One after another, as they share the environment's state. `of_toolbox` counts the other tools' calls."""
        results = []
        for call in calls:
            name = call["name"]
            if not isinstance(call["arguments"], dict):
                results.append(ToolResult.error(name, 'Write a call as {"name": ..., "arguments": {...}}.'))
            elif name in self._methods:
                text, is_error = await process.call("use", call, self.limits.turn_timeout)
                results.append(ToolResult(name, self.for_the_model(text), is_error))
            elif not self.toolbox or all(tool.name != name for tool in self.tools):
                results.append(ToolResult(name, str({"error": f"Tool {name} not found."}), is_error=True))
            elif len(of_toolbox) == self.limits.max_tool_calls:
                results.append(ToolResult.error(name, "No calls are left."))
            else:
                of_toolbox.append(name)
                results.append(await self.toolbox.run(name, call["arguments"]))
        return results


def _record(answer: Answer, reward: Reward, episode: Episode) -> None:
    episode.own_rewards = (episode.own_rewards or {}) | {reward.name: answer.scores[0]}
    episode.observations |= answer.observations
    episode.extra |= {column: values[0] for column, values in answer.extra.items()}
