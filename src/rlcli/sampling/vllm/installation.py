"""Find the `vllm` command and its version, without importing vLLM."""

import logging
import os
import shutil
import sys
from importlib import metadata
from pathlib import Path

from rlcli.config.specs import ServerSpec
from rlcli.system.errors import UserError

log = logging.getLogger(__name__)

OLDEST, NEWEST = (0, 32), (0, 35)
INSTALL = f"pip install 'vllm>={OLDEST[0]}.{OLDEST[1]},<{NEWEST[0]}.{NEWEST[1] + 1}'"


def find_executable(spec: ServerSpec) -> str | None:
    if (name := spec.executable) and (file := spec.search.find(name)) and file.is_file():
        return shutil.which(file)
    return which_vllm(name)


def which_vllm(name: str | None) -> str | None:
    # Beside this Python first: its environment need not be activated.
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    found = shutil.which(name or "vllm", path=search)
    return str(Path(found).absolute()) if found else None


def require_executable(spec: ServerSpec) -> str:
    if executable := find_executable(spec):
        return executable
    if name := spec.executable:
        raise UserError(f"`vllm.executable`: `{name}` is not a program. Give the path of a `vllm` command.")
    raise UserError(
        f"vLLM is not installed. Run `{INSTALL}`, name a `vllm` command from another environment in "
        "`vllm.executable`, or set `trl.use_vllm: false` for the built-in sampler."
    )


def installed_version(executable: str) -> str | None:
    """From the environment's metadata, since `vllm --version` takes many seconds."""
    libraries = Path(executable).resolve().parent.parent.glob("lib/python*/*-packages")
    return next((d.version for d in metadata.distributions(name="vllm", path=list(map(str, libraries)))), None)


def importable_version() -> str | None:
    """Of the vLLM in this Python's own environment, whose transfer engine the trainer can use."""
    return next((distribution.version for distribution in metadata.distributions(name="vllm")), None)


def check_version(version: str) -> None:
    release = tuple(int(part) if part.isdecimal() else -1 for part in version.split(".")[:2])
    if not OLDEST <= release <= NEWEST:
        log.warning(
            f"vLLM {version} is untested: rlcli supports {OLDEST[0]}.{OLDEST[1]} to {NEWEST[0]}.{NEWEST[1]}, "
            f"so if it fails, run `{INSTALL}` or set `trl.use_vllm: false`."
        )
