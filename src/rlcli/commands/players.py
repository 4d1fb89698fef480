"""Build the ways to play a run's episodes, and try its environments and agents before any weights load."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial

from rlcli.config import resolve
from rlcli.config.code_paths import is_function_path
from rlcli.config.schema import Config
from rlcli.config.specs import EpisodeLimits, PlayerSpec
from rlcli.data.conversation import ChatFormat
from rlcli.data.renderer import CompletionDecoder
from rlcli.data.task_set import TaskSet
from rlcli.data.tool_formats import ToolFormat
from rlcli.environments.endpoint import Endpoint
from rlcli.environments.hosted import HostedAgent, HostedEnvironment, HostedFactory
from rlcli.rewards.function import Reward
from rlcli.rollout.agents import AgentPlayer
from rlcli.rollout.dialogue import Dialogue
from rlcli.rollout.environments import EnvironmentPlayer, FactoryPlayer
from rlcli.rollout.play import Play, SingleTurn, ToolUse
from rlcli.rollout.players import Player, row_and_seed
from rlcli.sampling.protocol import Request
from rlcli.system.errors import Problems, UserError
from rlcli.system.event_loop import EventLoop
from rlcli.system.seeds import Purpose, derive_seed
from rlcli.tools.toolbox import Tool, Toolbox
from rlcli.types import Completion, Episode, Group, Message, ModelInput, Task
from rlcli.workers.host import CallFailed
from rlcli.workers.pool import Pool

log = logging.getLogger(__name__)

TRIAL_TURNS, TRIAL_ATTEMPTS = 3, 3
TRIAL_REPLY = "I think it is 1."


@dataclass(frozen=True)
class Trial:
    """An episode with made-up replies, and what it has shown that the run's own processes need not find out again."""

    task: Task
    episode: Episode
    modules: list[str] = field(default_factory=list)  # Those that it imported on the way.
    schemas: list[Message] | None = None


@dataclass(frozen=True)
class Playing:
    """All that the ways to play are made from."""

    config: Config
    decoder: CompletionDecoder
    tools: Sequence[Tool]
    tool_format: ToolFormat | None
    longest_prompt: int | None = None
    rewards: Sequence[Reward] = ()
    total_steps: int = 1

    def start(self, trials: Mapping[str, Trial], loop: EventLoop, stack: ExitStack) -> dict[str, Play]:
        """By a task's `player`, for those that have had a trial. Closing `stack` ends their processes."""
        toolbox, specs = self._toolbox(loop, stack), resolve.player_specs(self.config)
        plays: dict[str, Play] = {"": SingleTurn(self.decoder)}
        if toolbox:
            plays[""] = ToolUse(self._chat, toolbox, resolve.episode_limits(self.config))
        for key, trial in trials.items():
            plays[key] = self._player(specs[key], self._limits, toolbox, trial, loop, stack)
        return plays

    def try_out(self, sets: Sequence[TaskSet], problems: Problems) -> dict[str, Trial]:
        trials = {}
        limits = replace(self._limits, max_turns=min(TRIAL_TURNS, self._limits.max_turns or TRIAL_TURNS))
        for key, spec in resolve.player_specs(self.config).items():
            tasks = [task for tasks in sets for task in tasks.played_with(key, TRIAL_ATTEMPTS)]
            if not tasks or not is_function_path(spec.function.path):
                continue
            with closing(EventLoop()) as loop, ExitStack() as stack, problems.collecting():
                player = self._player(spec, limits, self._toolbox(loop, stack), None, loop, stack)
                stack.callback(loop.cancel_all)
                trials[key] = loop.run(self._trial(player, tasks))
        return trials

    @property
    def _limits(self) -> EpisodeLimits:
        return resolve.episode_limits(self.config, self.longest_prompt)

    @property
    def _chat(self) -> ChatFormat:
        assert self.tool_format
        most_tokens = self.longest_prompt and self.longest_prompt + self.config.trl.max_completion_length
        return ChatFormat.of(self.decoder, self.tool_format, most_tokens)

    def _toolbox(self, loop: EventLoop, stack: ExitStack) -> Toolbox | None:
        if not self.tools:
            return None
        toolbox = Toolbox(resolve.tools_spec(self.config), self.tools)
        stack.callback(lambda: loop.run(toolbox.close()))
        return toolbox

    def _player(
        self,
        spec: PlayerSpec,
        limits: EpisodeLimits,
        toolbox: Toolbox | None,
        trial: Trial | None,
        loop: EventLoop,
        stack: ExitStack,
    ) -> Player:
        """Without a `trial`, it is for one, and so keeps quiet."""

        def report(failure: Exception) -> None:
            player.warn_once("`close` failed. Its episode keeps its score.", f"\n{failure}")

        def pool_of(hosted: type, *arguments: object) -> Pool:
            make = partial(hosted, spec, trial.modules if trial else [], *arguments)
            pool = Pool(make, limits.turn_timeout, report, is_quiet=not trial)
            stack.callback(lambda: loop.run(pool.close()))
            return pool

        player: Player
        if spec.kind == "environment":
            player = EnvironmentPlayer(spec, pool_of(HostedEnvironment), self._chat, limits, toolbox)
        elif spec.kind == "agent":
            endpoint = Endpoint()
            stack.callback(lambda: loop.run(endpoint.close()))
            player = AgentPlayer(spec, pool_of(HostedAgent), self._chat, limits, endpoint)
        else:
            live = [reward for reward in self.rewards if reward.takes_environments]
            pool = pool_of(HostedFactory, resolve.rewards_spec(self.config), [reward.index for reward in live])
            player = FactoryPlayer(spec, pool, self._chat, limits, toolbox, self.tools, live, self.total_steps)
        player.is_quiet, player.schemas = not trial, trial.schemas if trial else None
        return player

    async def _trial(self, player: Player, tasks: list[Task]) -> Trial:
        """One bad row or seed must not keep a run from starting, so one that fails before the first turn is retried."""
        key = player.spec.function.key
        if player.spec.kind != "environment" and not player.chat.renderer.has_template:
            raise UserError(f"`{key}` needs a chat template, and the tokenizer has none. Set `chat_template: chatml`.")
        for attempt in range(TRIAL_ATTEMPTS):
            group = Group(tasks[attempt % len(tasks)], seed=derive_seed(self.config.seed, Purpose.TRIAL, attempt))
            trial = await self._trial_episode(player, group)
            if trial.episode.turns or trial.episode.stop_reason == "timeout":
                break
        episode, where = trial.episode, row_and_seed(group)
        if not episode.turns:
            raise UserError(f"`{key}` fails before the model's first turn, on {where}.\n{episode.error}")
        was_cut_short = player.spec.kind == "agent" and len(episode.turns) == TRIAL_TURNS
        if episode.error and not was_cut_short:
            log.warning(
                f"`{key}` failed on {where}, where the model was made to say {TRIAL_REPLY!r}. It must cope with any "
                f"text, or such episodes get no score.\n{episode.error}"
            )
        return trial

    async def _trial_episode(self, player: Player, group: Group) -> Trial:
        async def generate(request: Request) -> Completion:
            ids = player.chat.renderer.tokenizer.encode(TRIAL_REPLY, add_special_tokens=False)
            ids = [*ids, *sorted(self.decoder.end_ids)[:1]][: request.max_tokens]
            return Completion(ids, None, self.decoder.stop_reason(ids))

        dialogue, modules = Dialogue(Request(ModelInput([]), group.seed), generate, player.limits), []
        try:
            async with player.pool.borrowed() as process:
                await player.play(group, dialogue, process)
                modules = await process.call("new_modules", None, player.limits.turn_timeout)
        except (CallFailed, UserError) as failure:
            key = player.spec.function.key
            if isinstance(failure, UserError) and str(failure).startswith(f"`{key}"):  # It could not be loaded.
                raise
            if isinstance(failure, UserError) and dialogue.episode.turns:  # It has returned the wrong thing.
                raise UserError(f"`{key}`, on {row_and_seed(group)}: {failure}") from None
            player.record_failure(dialogue.episode, failure)
        return Trial(group.task, player.finished(dialogue), modules, player.schemas)
