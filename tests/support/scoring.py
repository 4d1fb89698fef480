"""Score fixed completions with rewards written as source text."""

from rlcli.config.schedule import make_schedule
from rlcli.rewards.scoring import open_scorer
from rlcli.rewards.trial import check_rewards
from rlcli.system.errors import Problems
from rlcli.types import Group, Prompt, Rollout

CHAT = [{"role": "user", "content": "Hi"}]


def score(project, rewards, keys=None, content="Hi", source=None):
    """Eight completions in two groups. Returns them and what the functions logged."""
    if source:
        project.write("judge.py", source)
    config = project.config({"trl.reward_funcs": rewards} | (keys or {}))
    groups = [
        Group(
            Prompt([1], content, {"answer": n}, f"row {n}"),
            [Rollout([i], None, "stop", text=f"t{i}") for i in range(4)],
            seed=10 * n,
        )
        for n in (1, 2)
    ]
    problems = Problems(config._origin.locate)
    loaded = check_rewards(config, [], 0, problems)
    problems.raise_any()
    with open_scorer(config, loaded, make_schedule(config, rows=8)) as scorer:
        logged = scorer.score(groups, steps_done=1)
    return [rollout for group in groups for rollout in group.rollouts], logged


def scores(*arguments, **options):
    """The first reward's."""
    return [next(iter(rollout.rewards.values())) for rollout in score(*arguments, **options)[0]]
