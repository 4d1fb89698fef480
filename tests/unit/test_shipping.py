"""What goes to a cluster's nodes, and how it is found there."""

import pytest

from rlcli import UserError
from rlcli.config.notes import config_notes
from rlcli.config.specs import FunctionSpec, SearchPath
from rlcli.launch.cluster import shipping
from rlcli.launch.cluster.run import _fitted_to_cluster
from rlcli.workers.importing import SHIPPED_CODE_VARIABLE, import_callable, shipped_copy


@pytest.fixture
def pack(project, tmp_path_factory):
    return lambda keys=None: shipping.pack_code(project.config(keys), tmp_path_factory.mktemp("packed"))


def test_code_goes_with_its_neighbours_but_without_secrets_runs_or_large_files(project, pack, monkeypatch, caplog):
    for name in ("lib/words.txt", ".env", "env/pyvenv.cfg", "out/config.resolved.yaml", "out/checkpoint-1/a.py"):
        project.write(name, "x")
    project.write("large.txt", "x" * 5001)
    (project.folder / "lib/back").symlink_to(project.folder)
    monkeypatch.setattr(shipping, "MAX_FILE_BYTES", 5000)
    with caplog.at_level("INFO"):
        copy = shipped_copy(project.folder, pack())
    files = sorted(str(file.relative_to(copy)) for file in copy.rglob("*") if file.is_file())
    assert files == ["config.yaml", "data.jsonl", "lib/words.txt", "rewards.py"]
    assert "large.txt" in caplog.text


def test_nothing_goes_for_installed_rewards(pack):
    package = pack({"trl.reward_funcs": ["rlcli.rewards.length"]})
    assert [file.name for file in package.rglob("*")] == ["__init__.py"]


def test_too_full_a_folder_is_refused(pack, monkeypatch):
    monkeypatch.setattr(shipping, "MAX_FILES", 2)
    with pytest.raises(UserError, match="Move the code to a folder of its own"):
        pack()


@pytest.mark.parametrize("path", ["judge.score", "judge.py:score", "inner/../judge.py:score"])
def test_the_shipped_copy_wins_over_a_nodes_own(project, pack, monkeypatch, path):
    (project.folder / "inner").mkdir()
    project.write("judge.py", "def score(): return 'new'")
    monkeypatch.setenv(SHIPPED_CODE_VARIABLE, str(pack({"trl.reward_funcs": [path]})))
    project.write("judge.py", "def score(): return 'stale'")
    assert import_callable(FunctionSpec(path, "key", SearchPath(project.config().folders)))() == "new"


def test_rays_keys_get_a_note_where_they_do_nothing(project):
    assert "No effect without `launcher: ray`: ray." in config_notes(project.config({"ray.max_restarts": 1}))
    config = project.config({"use_ray": True, "ray.vllm_servers": 2, "trl.vllm_mode": "colocate"})
    assert config.launcher == "ray"
    assert "No effect unless Ray starts vLLM: ray.vllm_servers." in config_notes(config)


@pytest.mark.parametrize(
    ("gpus", "keys", "shares"),
    [
        (8, {}, True),
        (9, {}, False),
        (9, {"vllm.tensor_parallel_size": 2}, True),
        (8, {"trl.vllm_mode": "server"}, False),
        (8, {"rollout.async_steps": 1}, False),
        (4, {}, False),  # The cluster has yet to grow.
    ],
)
def test_vllm_shares_the_trainers_gpus_when_the_cluster_has_no_others(project, gpus, keys, shares):
    config = project.config({"use_ray": True, "trl.use_vllm": True} | keys)
    fitted = _fitted_to_cluster(config, processes=8, gpus=gpus)
    assert (fitted.trl.vllm_mode == "colocate") == shares
