"""rlcli in a real Jupyter kernel, whose main thread is inside an event loop."""

import pytest
from jupyter_client.manager import start_new_kernel

from tests.support.processes import wait_for
from tests.support.runs import read_jsonl

SET_UP = """
import asyncio, psutil, rlcli
from datasets import Dataset

asyncio.get_running_loop()
calls, steps = [], []

async def awaited(completions):
    await asyncio.sleep(0)
    calls.append(len(completions))
    return [len(completion) for completion in completions]

class Vowels:
    def __call__(self, completions):
        return [sum(map(completion.count, "aeiou")) for completion in completions]

config = dict(
    base_model=MODEL, rl="gdpo", adapter="lora", learning_rate=0.01, prompts_per_step=2, val_set_size=2,
    datasets=Dataset.from_dict({"prompt": [f"Say {n}" for n in range(8)]}), output_dir="out", max_steps=9999,
    trl=dict(reward_funcs=[awaited, Vowels, lambda completion_ids: [ids[0] for ids in completion_ids]],
             num_generations=4, max_completion_length=8),
)
assert rlcli.validate(config)["valid"]
assert rlcli.pilot(config, prompts=2)["verdict"] == "learnable"
"""
AFTERWARDS = """
last = steps[-1]["step"]
config |= {"max_steps": last + 2, "auto_resume_from_checkpoints": True}
output = rlcli.train(config | {"rewards": {"workers": 1}}, on_step=steps.append)
assert [row["step"] for row in steps] == list(range(1, last + 3)) and calls
assert rlcli.evaluate(config)["model"]["name"] == "out"
assert rlcli.merge(output).is_dir()
assert not psutil.Process().children(recursive=True)
"""


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    for variable in ("JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(variable, str(tmp_path / "jupyter"))
    manager, client = start_new_kernel(cwd=str(tmp_path), startup_timeout=120)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def run_cell(client, code):
    """What the cell showed."""
    shown = []
    reply = client.execute_interactive(code, timeout=300, output_hook=lambda message: shown.append(message["content"]))
    assert reply["content"]["status"] == "ok", "\n".join(reply["content"]["traceback"])
    return str(shown)


def test_a_run_is_interrupted_and_a_second_one_goes_on_from_it(kernel, tmp_path, tiny_model):
    manager, client = kernel
    run_cell(client, SET_UP.replace("MODEL", repr(tiny_model())))

    client.execute("rlcli.train(config, on_step=steps.append)", stop_on_error=False)
    metrics = tmp_path / "out/metrics.jsonl"
    wait_for(lambda: metrics.exists() and metrics.read_text().count("\n") >= 2)
    manager.interrupt_kernel()
    assert client.get_shell_msg(timeout=120)["content"]["ename"] in ("KeyboardInterrupt", "Interrupted")
    assert (tmp_path / f"out/checkpoint-{read_jsonl(metrics)[-1]['step']}").exists()

    shown = run_cell(client, AFTERWARDS)
    assert "Resuming after step" in shown and "Saved the adapter" in shown
