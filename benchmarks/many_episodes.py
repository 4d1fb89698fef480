"""What hundreds of slow episodes add to a step, and whether memory grows over many. The model is tiny and random."""

import argparse
import sys
import tempfile
import time
from contextlib import redirect_stdout, suppress
from pathlib import Path
from statistics import median

import psutil

TURNS, GROUP, EPISODES = 3, 8, 256


class Waiting:
    def __init__(self, seconds):
        self.seconds, self.turns_left = seconds, TURNS
        self.state = bytearray(100_000)  # If episodes were kept, 10,000 of these would show.

    def reset(self, seed):
        return f"Task {seed % 1000}"

    def step(self, reply):
        time.sleep(self.seconds)
        self.turns_left -= 1
        return "On.", len(reply), self.turns_left == 0


def waiting_agent(base_url, api_key, model, seed, seconds):
    from openai import OpenAI

    environment = Waiting(seconds)
    messages, total = [{"role": "user", "content": environment.reset(seed)}], 0
    with OpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(TURNS):
            reply = client.chat.completions.create(model=model, messages=messages).choices[0].message.content
            observation, reward, _ = environment.step(reply)
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": observation}]
            total += reward
    return total


def train(folder, kind, seconds, steps, on_step):
    import rlcli

    name = {"environment": "Waiting", "agent": "waiting_agent"}[kind]
    config = {
        "base_model": str(folder / "model"),
        "output_dir": str(folder / "out"),
        "overwrite_output_dir": True,
        "rl": "grpo",
        "trl": {"num_generations": GROUP, "max_completion_length": 96, "use_vllm": False},
        "rollout": {kind: {"path": f"{__file__}:{name}", "kwargs": {"seconds": seconds}}, "max_turn_length": 4},
        "prompts_per_step": EPISODES // GROUP,
        "max_steps": steps,
        "learning_rate": 1e-3,
    }
    with redirect_stdout(sys.stderr):
        rlcli.train(config, on_step=on_step)


def megabytes():
    """Of this process, and of all others. Shared pages are counted once."""
    others = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            others += child.memory_full_info().pss
    return psutil.Process().memory_full_info().pss / 1e6, others / 1e6


def show_waiting(folder, kind):
    seconds = {}
    for wait in (0, 1):
        rows = []
        train(folder, kind, wait, 4, rows.append)
        assert not any(row["episodes/failure_ratio"] for row in rows)
        seconds[wait] = [row["time/step"] for row in rows]
    quick, slow = median(seconds[0][1:]), median(seconds[1][1:])
    print("| Kind | First step, s | Step with no wait, s | With waits of 1 s | Added | One episode waits |")
    print(f"| {kind} | {seconds[0][0]:.1f} | {quick:.1f} | {slow:.1f} | {slow - quick:.1f} | {TURNS} |\n")


def show_memory(folder, kind, steps):
    sizes = []
    train(folder, kind, 0, steps, lambda _: sizes.append(megabytes()))
    print("| Episodes | Trainer, MB | All other processes, MB |")
    tenth = max(1, steps // 10)
    for step in range(tenth, steps + 1, tenth):
        print(f"| {step * EPISODES:,} | {sizes[step - 1][0]:.0f} | {sizes[step - 1][1]:.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=["environment", "agent"], default="environment")
    parser.add_argument("--memory-steps", type=int, default=40)
    options = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.support.tiny import save_model

    with tempfile.TemporaryDirectory() as name:
        save_model(Path(name, "model"))
        show_waiting(Path(name), options.kind)
        if options.memory_steps:
            show_memory(Path(name), options.kind, options.memory_steps)


if __name__ == "__main__":
    main()
