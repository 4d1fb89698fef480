"""How long a step takes under vLLM when one tool call in eight takes 2 s, and every episode makes four calls."""

import argparse
import asyncio
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

SLOW_SECONDS, SLOW_SHARE, CALLS = 2, 1 / 8, 4
TOKENS_PER_TURN = 1.5  # Few, so that a CPU's slow sampling does not hide the time in tools.
CALL = '<tool_call>{"name": "wait"}</tool_call>'


def plain_tool(slow_share):
    def wait() -> str:
        """Take some time."""
        seconds = SLOW_SECONDS * (random.random() < slow_share)
        time.sleep(seconds)
        return str(seconds)

    return wait


def async_tool(slow_share):
    async def wait() -> str:
        """Take some time."""
        seconds = SLOW_SECONDS * (random.random() < slow_share)
        await asyncio.sleep(seconds)
        return str(seconds)

    return wait


def prepare_calling_model(folder):
    """A random model in which a whole call is one token, drawn at a fixed rate whatever came before."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from workloads import prepare_model

    path = prepare_model("random-shallow", folder)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    tokenizer.add_tokens([CALL])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with torch.no_grad():
        model.model.embed_tokens.weight[:, 0] = 1
        constant_feature = model.model(torch.arange(64)[None]).last_hidden_state[..., 0].mean()
        model.lm_head.weight[-1] = 0
        model.lm_head.weight[-1, 0] = math.log(len(tokenizer) / (TOKENS_PER_TURN - 1)) / constant_feature
    for part in (model, tokenizer):
        part.save_pretrained(path)
    return path


def run(settings, tool, slow_share, workers):
    """Mean seconds of a step, of its slowest episode's calls, and of the slowest call of each turn added up."""
    import rlcli

    tools = [{"path": f"slow_tools.{tool}", "kwargs": {"slow_share": slow_share}}]
    output = rlcli.train(settings | {"rollout": {"tools": tools, "max_tool_calls": CALLS, "tool_workers": workers}})
    metrics, rollouts = (
        list(map(json.loads, (output / f"{log}.jsonl").read_text().splitlines())) for log in ("metrics", "rollouts")
    )
    steps = []
    for step in metrics[2:]:  # The first steps start the tools' processes.
        episodes = [row["messages"] for row in rollouts if row["step"] == step["step"]]
        waits = [[int(turn["content"]) for turn in turns if turn["role"] == "tool"] for turns in episodes]
        assert {len(calls) for calls in waits} == {CALLS}, episodes
        steps.append((step["time/step"], max(map(sum, waits)), sum(map(max, zip(*waits, strict=True)))))
    return [fmean(column) for column in zip(*steps, strict=True)]


def measure(arguments, folder):
    import yaml
    from trainers import in_new_process
    from workloads import base_config

    model = in_new_process(prepare_calling_model, folder)
    Path(folder, "prompts.jsonl").write_text(json.dumps({"prompt": "w1 w2 w3", "answer": "0"}))
    settings = base_config(model, f"{folder}/prompts.jsonl", Path(folder, "out"))
    # All weights are trained, as vLLM's CPU build is slow with an adapter.
    settings = {key: value for key, value in settings.items() if not key.startswith(("adapter", "lora_"))}
    settings["trl"] |= {"use_vllm": True, "reward_funcs": ["workloads.variety"], "beta": 0}
    settings |= {"vllm": {"executable": arguments.vllm, "max_model_len": 1024, "enable_prefix_caching": True}}
    settings |= {"max_steps": arguments.steps + 2, "prompts_per_step": 4}
    Path(folder, "config.yaml").write_text(yaml.safe_dump(settings))

    os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "rlcli", "vllm-serve", f"{folder}/config.yaml"]
    with Path(folder, "server.log").open("w") as log, subprocess.Popen(command, stdout=log) as server:
        try:
            while "vLLM is ready" not in Path(log.name).read_text():
                assert server.poll() is None, Path(log.name).read_text()
                time.sleep(0.5)
            rest, _, _ = in_new_process(run, settings, "async_tool", 0, 4)
            print(f"With no slow call, a step takes {rest:.1f} s.\n")
            print("| Tool | `tool_workers` | Slowest episode, s | Turn by turn, s | Step, s |\n|---|---|---|---|---|")
            for tool, workers in (("async_tool", 4), ("plain_tool", 4), ("plain_tool", 16)):
                step, slowest, by_turn = in_new_process(run, settings, tool, SLOW_SHARE, workers)
                kind = tool.removesuffix("_tool")
                print(f"| {kind} | {workers} | {slowest:.1f} | {by_turn:.1f} | {step:.1f} |", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", help="the vllm command, if it is in another environment")
    parser.add_argument("--steps", type=int, default=8, help="timed steps in each run")
    with tempfile.TemporaryDirectory() as folder:
        measure(parser.parse_args(), folder)
