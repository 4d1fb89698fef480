"""Score fixed completions with rewards written as source text."""

import asyncio
from contextlib import closing

from rlcli.config.resolve import rewards_spec
from rlcli.reporting.metrics import batch_metrics
from rlcli.rewards.scoring import Scorer
from rlcli.rewards.trial import check_rewards
from rlcli.system.errors import Problems
from rlcli.system.event_loop import EventLoop
from rlcli.types import Batch, Group, Task
from tests.support.batches import make_episode

CHAT = [{"role": "user", "content": "Hi"}]


def score(project, rewards, keys=None, content="Hi", source=None):
    """Eight completions in two groups. Returns them and their metrics."""
    if source:
        project.write("judge.py", source)
    config = project.config({"trl.reward_funcs": rewards} | (keys or {}))
    groups = [
        Group(
            Task(content, {"answer": n + 1}, f"row {n + 1}"),
            [make_episode([1], [i], text=f"t{i}") for i in range(4)],
            seed=10 * n,
            number=n,
            steps_done=1,
        )
        for n in range(2)
    ]
    spec, problems = rewards_spec(config), Problems(config._origin.locate)
    loaded = check_rewards(spec, {}, 4, 0, problems)
    problems.raise_any()

    async def score_all():
        await scorer.load()
        await asyncio.gather(*(scorer.score(groups[call], []) for call in scorer.calls(groups)))

    with closing(EventLoop()) as loop:
        scorer = Scorer(spec, loaded, loop, groups_per_step=2, total_steps=config.max_steps)
        try:
            loop.wait_for(score_all())
        finally:
            loop.cancel_all()
            loop.run(scorer.close())
    return Batch(groups).episodes, batch_metrics(Batch(groups))


def scores(*arguments, **options):
    """The first reward's."""
    return [next(iter(episode.rewards.values())) for episode in score(*arguments, **options)[0]]
