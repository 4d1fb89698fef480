"""Real vLLM for tests: the one that scripts/install_test_vllm.sh builds."""

import os
import shlex
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from rlcli.config.resolve import model_spec, server_spec
from rlcli.sampling.vllm.command import ServeCommand
from tests.support.processes import DYING_WITH_US, wait_for
from tests.support.runs import ROOT

EXECUTABLE = ROOT / ".venv-vllm/bin/vllm"
IN_VLLM = ROOT / "tests/support/in_vllm"  # Middleware, for PYTHONPATH.
IS_INSTALLED = (ROOT / ".venv-vllm/installed").exists()

# CI never skips, so there a missing vLLM fails.
needs_vllm = pytest.mark.skipif(
    not IS_INSTALLED and not os.environ.get("RLCLI_TEST_REQUIRE_ALL"),
    reason="needs real vLLM: run `make test-vllm-env` first",
)

# vLLM's CPU attention has no kernel for smaller heads.
MODEL_SHAPE = {"hidden_size": 128, "num_attention_heads": 4, "initializer_range": 0.1, "attention_dropout": 0.0}
MODEL_SHAPE |= {"max_position_embeddings": 1024}
USE_VLLM = {"trl.use_vllm": True, "vllm.executable": str(EXECUTABLE), "vllm.enable_prefix_caching": True}


def as_flags(overrides):
    return [f"--{key}={value}" for key, value in overrides.items()]


def server_of(config):
    return server_spec(config, model_spec(config))


def serve_command(config, record, plan, context_length=None, executable="vllm"):
    return ServeCommand(executable, server_of(config), model_spec(config), record, plan, context_length)


@contextmanager
def quickly_starting_vllm(folder):
    """A command for `vllm.executable`, and the process whose children its servers are. See in_vllm/forking.py."""
    address, executable = Path(tempfile.mkdtemp(), "vllm.socket"), folder / "vllm"
    command = [str(EXECUTABLE.with_name("python")), str(IN_VLLM / "forking.py"), str(address)]
    executable.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    executable.chmod(0o755)
    with subprocess.Popen([*DYING_WITH_US, *command]) as parent:
        try:
            wait_for(lambda: address.exists() or parent.poll() is not None)
            yield SimpleNamespace(executable=str(executable), pid=parent.pid)
        finally:
            parent.kill()
