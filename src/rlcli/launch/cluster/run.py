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

from rlcli.config.layout import make_layout
from rlcli.config.schema import Config
from rlcli.launch.cluster.attempt import attempt
from rlcli.launch.cluster.placement import LOSSES, placed
from rlcli.launch.cluster.shipping import pack_code
from rlcli.reporting.terminal import showing_notes
from rlcli.sampling.vllm.installation import find_executable
from rlcli.storage.run_folder import RESOLVED_CONFIG, RunFolder, claim_folder
from rlcli.system import interrupts
from rlcli.system.errors import RunError, ServerLost, UserError, WorkerLost, first_line

log = logging.getLogger(__name__)

RELEASE_SECONDS = 60  # For a lost leader to let go of the output folder.


def launch(config: Config, processes: int) -> None:
    make_layout(config, processes)
    if "runtime_resources" in Path(config.output_dir).expanduser().absolute().parts:  # Under `ray job submit`.
        raise UserError("`output_dir` is in Ray's copy of the working directory, which Ray deletes. Give a full path.")
    with claim_folder(config) as folder:  # Only to make it, and to refuse it early if it is in use.
        paths = {"output_dir": str(folder.path.absolute()), "search_paths": list(map(str, config.folders))}
    config = config.model_copy(update=paths)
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
    trl = config.trl
    use_vllm = trl.use_vllm
    if use_vllm is None:
        use_vllm = bool(config.vllm.servers or config.ray.vllm_servers > 1 or (use_gpu and find_executable(config)))
    if use_vllm and use_gpu and _has_only_trainers_gpus(config, processes, gpus):
        # The first trainer plans the shared GPUs, as it does without Ray, and may find that vLLM does not fit.
        trl = trl.model_copy(update={"vllm_mode": "colocate"})
    else:
        trl = trl.model_copy(update={"use_vllm": use_vllm})
    return config.model_copy(update={"ray": config.ray.model_copy(update={"use_gpu": use_gpu}), "trl": trl})


def _has_only_trainers_gpus(config: Config, processes: int, gpus: float) -> bool:
    """And the config does not ask for servers with GPUs of their own, for which more nodes may yet start."""
    asks_for_own_gpus = config.trl.vllm_mode == "server" or config.ray.vllm_servers > 1 or config.rollout.async_steps
    if asks_for_own_gpus or config.chooses_servers:
        return False
    return processes <= gpus < processes + config.vllm.gpu_count


def _run(config: Config, processes: int, folder: RunFolder) -> None:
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
            config = config.model_copy(update={"auto_resume_from_checkpoints": True, "overwrite_output_dir": True})
        deadline = time.monotonic() + RELEASE_SECONDS
        while folder.is_in_use() and time.monotonic() < deadline:
            time.sleep(0.25)


def _last_start(folder: RunFolder) -> int | None:
    """A run writes this file once it has made the folder its own."""
    file = folder.path / RESOLVED_CONFIG
    return file.stat().st_mtime_ns if file.exists() else None
