"""Fine-tune language models with GRPO and GDPO from one YAML file.

The names in `__all__` are the whole public API. Every submodule is private.
"""

import os

from rlcli.api import evaluate, merge, pilot, train, validate
from rlcli.config.loading import load_config
from rlcli.config.schema import Config
from rlcli.system.errors import RunError, UserError

__all__ = ["Config", "RunError", "UserError", "evaluate", "load_config", "merge", "pilot", "train", "validate"]

# By default torch's idle CPU threads spin for so long that, beside one busy process, they starve the thread for which
# they wait. OpenMP reads this once, when torch is first imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")
