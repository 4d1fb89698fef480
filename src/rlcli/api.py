"""The commands as Python functions. Each imports torch only when it is called, which `import rlcli` must not."""

import os
import pickle
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlcli.config.loading import Reading, load_config, parse_config, read_config, read_mapping
from rlcli.config.schema import Config
from rlcli.system import interrupts
from rlcli.system.errors import UserError
from rlcli.system.secrets import remember_keys
from rlcli.types import OnStep

# In a mapping, functions, classes and `datasets.Dataset` objects may stand wherever a file would have a path.
ConfigLike = Config | Mapping[str, Any] | str | os.PathLike[str]


def train(
    config: ConfigLike,
    *,
    on_step: OnStep | None = None,
    num_processes: int = 1,
    main_process_port: int | None = None,
    num_nodes: int = 1,
    node_rank: int = 0,
    main_process_ip: str | None = None,
) -> Path:
    """Train as a config, a mapping of its keys or its file says, and return the output folder.

    `on_step` is called in this process with each step's metrics. If it raises, the run saves a checkpoint and stops.
    """
    config = _as_config(config)
    if on_step is not None and not callable(on_step):
        raise UserError("`on_step` should be a function that takes a step's metrics.")
    if config.launcher == "ray":
        if num_nodes > 1 or node_rank or main_process_ip or main_process_port:
            raise UserError("`launcher`: Ray chooses nodes and ports. Leave out the flags for them.")
        if not find_spec("ray"):
            raise UserError("`launcher: ray` needs Ray. Run `pip install 'ray[default]'`.")
        from rlcli.launch.cluster.run import launch as launch_on_ray

        pickle.dumps(config)  # An object that cannot be copied is refused before a cluster starts.
        with _stopping_the_run_on_failure(on_step) as relay:
            launch_on_ray(config, num_processes, relay)
    elif num_processes > 1 or num_nodes > 1 or node_rank:
        from rlcli.launch.local import Nodes, launch

        with _stopping_the_run_on_failure(on_step) as relay:
            launch(config, num_processes, Nodes(num_nodes, node_rank, main_process_ip, main_process_port), relay)
    else:
        from rlcli.commands.memory import run_and_free
        from rlcli.commands.train import run_process

        run_and_free(run_process, config, on_step)
    return Path(config.output_dir).expanduser()


def validate(
    config: ConfigLike,
    *,
    num_processes: int | None = None,
    gpus: str | None = None,
    strict: bool = False,
    audit: bool = True,
) -> dict[str, Any]:
    """What `rlcli validate --json` prints. Mistakes are not raised, but listed under `problems`."""
    from rlcli.commands.findings import as_report, check

    def read() -> Reading:
        if isinstance(config, Config):
            return Reading(config, [], [])
        return read_mapping(config, strict) if isinstance(config, Mapping) else read_config(Path(config), {}, strict)

    return as_report(partial(check, read, num_processes, gpus, schema_only=False, audit=audit))


def pilot(config: ConfigLike, *, prompts: int = 16) -> dict[str, Any]:
    """Sample and score without training, and return what `rlcli pilot --json` prints."""
    from rlcli.commands import findings, pilot
    from rlcli.commands.memory import run_and_free

    settings = _as_config(config)
    _require_positive(prompts=prompts)
    with _as_a_command(settings):
        return findings.as_json(run_and_free(pilot.pilot, settings, prompts))


def evaluate(
    config: ConfigLike,
    *,
    model: str | os.PathLike[str] | None = None,
    samples: int | None = None,
    temperature: float | None = None,
    pass_score: float = 1.0,
    base: bool = True,
) -> dict[str, Any]:
    """What `rlcli eval --json` prints. `config` may also be a run's folder."""
    from rlcli.commands import evaluate, findings, results
    from rlcli.commands.memory import run_and_free

    settings, within = _as_run(config)
    _require_positive(samples=samples, temperature=temperature or None)
    results.require_held_out_data(settings, settings.output_dir)
    with _as_a_command(settings) as console:
        settings, name = results.with_sampling(settings, samples, temperature), os.fspath(model) if model else within
        return findings.as_json(run_and_free(evaluate.compare, settings, name, base, pass_score, console))


def merge(config: ConfigLike, *, lora_model_dir: str | os.PathLike[str] | None = None) -> Path:
    """Merge the trained adapter into its base model, and return that folder. `config` may also be a run's folder."""
    from rlcli.commands.memory import run_and_free
    from rlcli.commands.merge import merge_adapter
    from rlcli.commands.results import adapter_to_merge

    settings, within = _as_run(config)
    named = lora_model_dir or within
    with _as_a_command(settings):
        return run_and_free(merge_adapter, settings, adapter_to_merge(settings, Path(named) if named else None))


def _as_config(config: ConfigLike) -> Config:
    if isinstance(config, Config):
        return config
    return parse_config(config) if isinstance(config, Mapping) else load_config(config)


def _as_run(config: ConfigLike) -> tuple[Config, str | None]:
    from rlcli.commands.results import config_or_run

    if isinstance(config, Config | Mapping):
        return _as_config(config), None
    return config_or_run(Path(config), {})


def _require_positive(**arguments: float | None) -> None:
    for name, value in arguments.items():
        if value is not None and value <= 0:
            raise UserError(f"`{name}` should be above 0, not {value}.")


@contextmanager
def _as_a_command(config: Config) -> Iterator[Any]:
    """Notes and warnings are printed as on the command line. Gives the console."""
    from rich.console import Console

    from rlcli.reporting.display import without_library_bars
    from rlcli.reporting.terminal import showing_notes

    remember_keys(config.as_written())
    console = Console()
    with showing_notes(console), without_library_bars(console):
        yield console


@contextmanager
def _stopping_the_run_on_failure(on_step: OnStep | None) -> Iterator[OnStep]:
    """To a launcher, an error in `on_step` is an interrupt, at which the run saves. The caller gets the error."""
    failures: list[BaseException] = []

    def relay(row: dict[str, Any]) -> None:
        try:
            if on_step and not failures:
                on_step(row)
        except BaseException as error:
            failures.append(error)
            raise interrupts.Interrupted(signal.SIGTERM) from None

    try:
        yield relay
    except interrupts.Interrupted:
        if not failures:
            raise
    if failures:
        raise failures[0]
