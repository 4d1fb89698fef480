"""Environments and agents. Configs name the built-in environments as `rlcli.environments.<name>`."""

from rlcli.environments.openenv_client import openenv
from rlcli.environments.reasoning_tasks import reasoning_gym
from rlcli.environments.text_games import textarena

__all__ = ["openenv", "reasoning_gym", "textarena"]
