"""Loading and calling rewards. Configs name the built-in ones as `rlcli.rewards.<name>`."""

from rlcli.rewards.builtin import exact_match, length, matches_regex, math_answer, valid_json
from rlcli.rewards.coding.reward import code_tests
from rlcli.rewards.judging import judge

__all__ = ["code_tests", "exact_match", "judge", "length", "matches_regex", "math_answer", "valid_json"]
