"""Fine-tune language models with GRPO and GDPO from one YAML file.

The names in `__all__` are the whole public API. Every submodule is private.
"""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlcli.config.loading import load_config, parse_config
from rlcli.config.schema import Config
from rlcli.system.errors import RunError, UserError

__all__ = ["Config", "RunError", "UserError", "load_config", "train"]

# By default torch's idle CPU threads spin for so long that, beside one busy process, they starve the thread for which
# they wait. OpenMP reads this once, when torch is first imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def train(
    config: Config | Mapping[str, Any] | str | os.PathLike[str],
    *,
    num_processes: int = 1,
    main_process_port: int | None = None,
    num_nodes: int = 1,
    node_rank: int = 0,
    main_process_ip: str | None = None,
) -> Path:
    """Train as a config, a mapping of its keys or its file says, and return the output folder."""
    if isinstance(config, Mapping):
        config = parse_config(config)
    elif not isinstance(config, Config):
        config = load_config(config)
    if config.launcher == "ray":
        if num_nodes > 1 or node_rank or main_process_ip or main_process_port:
            raise UserError("`launcher`: Ray chooses nodes and ports. Leave out the flags for them.")
        if not find_spec("ray"):
            raise UserError("`launcher: ray` needs Ray. Run `pip install 'ray[default]'`.")
        from rlcli.launch.cluster.run import launch as launch_on_ray

        launch_on_ray(config, num_processes)
    elif num_processes > 1 or num_nodes > 1 or node_rank:
        from rlcli.launch.local import Nodes, launch

        launch(config, num_processes, Nodes(num_nodes, node_rank, main_process_ip, main_process_port))
    else:
        from rlcli.commands.train import run_process  # Imports torch, which `import rlcli` must not.

        run_process(config)
    return Path(config.output_dir).expanduser()
