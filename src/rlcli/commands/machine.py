"""What this machine lacks for a run."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

from rlcli.config import resolve
from rlcli.config.schema import Config
from rlcli.config.specs import ModelSpec
from rlcli.planning.plan import visible_gpus
from rlcli.sampling.vllm.command import require_executable
from rlcli.sampling.vllm.registry import find_servers
from rlcli.system.errors import Problems, UserError


def check_machine(config: Config, model: ModelSpec, problems: Problems) -> None:
    if model.is_quantised and not find_spec("bitsandbytes"):
        problems.add("`adapter: qlora` needs bitsandbytes. Run `pip install bitsandbytes`.")
    if visible_gpus():
        problems.attempt(check_compiler)
    server = resolve.server_spec(config, model)
    with problems.collecting():
        if config.trl.use_vllm is not False and not find_servers(server):
            require_executable(server)


def check_compiler() -> None:
    """Triton, which computes the log-probs on a GPU, compiles a little C against Python's headers at first use."""
    if not find_spec("triton"):
        return
    if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
        raise UserError("Triton's GPU kernels need a C compiler. Run `apt-get install gcc`, or name one in CC.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise UserError("Triton's GPU kernels need Python's headers. Run `apt-get install python3-dev`.")
