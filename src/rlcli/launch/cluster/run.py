"""Join a Ray cluster, and see a run through to its end, however often a worker is lost."""

import logging
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import ray
from ray.exceptions import RayError
from rich.console import Console

from rlcli.config.keys import with_settings
from rlcli.config.resolve import model_spec, output_spec, server_spec
from rlcli.config.schedule import make_layout
from rlcli.config.schema import Config
from rlcli.launch.cluster.attempt import attempt
from rlcli.launch.cluster.placement import LOSSES, placed
from rlcli.launch.cluster.shipping import pack_code
from rlcli.reporting.logs import RESOLVED_CONFIG
from rlcli.reporting.terminal import showing_notes
from rlcli.sampling.vllm.command import find_executable
from rlcli.storage.run_folder import claim_folder, is_in_use
from rlcli.system import interrupts
from rlcli.system.errors import RunError, ServerLost, UserError, WorkerLost, first_line

log = logging.getLogger(__name__)

RELEASE_SECONDS = 60  # For a lost leader to let go of the output folder.


def launch(config: Config, processes: int) -> None:
    make_layout(config, processes)
    output = output_spec(config)
    folder = output.folder.absolute()
    if "runtime_resources" in folder.parts:  # Under `ray job submit`.
        raise UserError("`output_dir` is in Ray's copy of the working directory, which Ray deletes. Give a full path.")
    with claim_folder(output):  # Only to make it, and to refuse it early if it is in use.
        config = with_settings(config, {"output_dir": str(folder), "search_paths": list(map(str, config.folders))})
    with interrupts.handling(), showing_notes(Console()), _connected(config):
        gpus = ray.cluster_resources().get("GPU", 0)
        _run(_fitted_to_cluster(config, processes, gpus), processes, folder)


@contextmanager
def _connected(config: Config) -> Iterator[None]:
    if ray.is_initialized():
        raise UserError("`launcher`: rlcli joins Ray itself, to send your code. Call `ray.shutdown()` first.")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with TemporaryDirectory(prefix="rlcli-") as scratch:
            _join(pack_code(config, Path(scratch)))
        if signal.getsignal(signal.SIGTERM) is not handler:  # Ray's would exit without a checkpoint.
            signal.signal(signal.SIGTERM, handler)
        yield
    except (ConnectionError, RayError) as error:
        raise RunError(f"Ray failed: {first_line(error)}. Check RAY_ADDRESS and `ray status`.") from None
    finally:
        ray.shutdown()


def _join(code: Path) -> None:
    environment = {"py_modules": [str(code)]}
    try:
        ray.init(runtime_env=environment, include_dashboard=False, log_to_driver=False, logging_level=logging.ERROR)
    except ValueError as error:
        raise UserError(
            f"Ray refused the run: {first_line(error)}. Check RAY_ADDRESS, and give a Ray job no `py_modules`."
        ) from None


def _fitted_to_cluster(config: Config, processes: int, gpus: float) -> Config:
    """The defaults that depend on hardware go by the cluster's, not by this machine's."""
    use_gpu = bool(gpus) if config.ray.use_gpu is None else config.ray.use_gpu
    use_vllm = config.trl.use_vllm
    if use_vllm is None:
        can_start_vllm = use_gpu and find_executable(server_spec(config, model_spec(config)))
        use_vllm = bool(config.vllm.servers or config.ray.vllm_servers > 1 or can_start_vllm)
    # If the config asks for servers with GPUs of their own, more nodes may yet start for them.
    asks_for_own_gpus = config.trl.vllm_mode == "server" or config.ray.vllm_servers > 1 or config.rollout.async_steps
    fits_only_trainers = processes <= gpus < processes + config.vllm.gpu_count
    if use_vllm and use_gpu and fits_only_trainers and not asks_for_own_gpus and not config.chooses_servers:
        # The first trainer plans the shared GPUs, as it does without Ray, and may find that vLLM does not fit.
        return with_settings(config, {"ray.use_gpu": use_gpu, "trl.vllm_mode": "colocate"})
    return with_settings(config, {"ray.use_gpu": use_gpu, "trl.use_vllm": use_vllm})


def _run(config: Config, processes: int, folder: Path) -> None:
    servers = config.ray.vllm_servers if config.trl.use_vllm and not config.chooses_servers else 0
    earlier_start = _last_start(folder)
    for restart in count(1):
        try:
            with placed(config, processes, servers) as placement:
                attempt(config, placement)
            break
        except (WorkerLost, *LOSSES) as error:
            loss = str(error) if isinstance(error, WorkerLost) else f"Ray lost a worker: {first_line(error)}."
            has_started = _last_start(folder) != earlier_start
            if restart > config.ray.max_restarts or (isinstance(error, ServerLost) and not has_started):
                raise RunError(loss) from None
        log.warning(f"Restarting the run ({restart} of {config.ray.max_restarts}). {loss}")
        if has_started:  # Until then, any checkpoints in the folder are another run's.
            config = with_settings(config, {"auto_resume_from_checkpoints": True, "overwrite_output_dir": True})
        deadline = time.monotonic() + RELEASE_SECONDS
        while is_in_use(folder) and time.monotonic() < deadline:
            time.sleep(0.25)


def _last_start(folder: Path) -> int | None:
    """A run writes this file once it has made the folder its own."""
    file = folder / RESOLVED_CONFIG
    return file.stat().st_mtime_ns if file.exists() else None
