"""The seconds that the first process alone spends on a large step under vLLM. There is no model and no vLLM.

A second process answers on loopback with made-up replies of vLLM's shape, so its time is not counted.
"""

import argparse
import gc
import json
import math
import multiprocessing
import pickle
import random
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import psutil
from transformers import AutoTokenizer

import rlcli
from rlcli.config import resolve
from rlcli.data.renderer import CompletionDecoder, Renderer
from rlcli.reporting.diagnosis import Diagnosis
from rlcli.reporting.logs import ROLLOUTS, append_rows, rollout_rows
from rlcli.reporting.metrics import step_metrics
from rlcli.rewards.function import Reward
from rlcli.rewards.scoring import make_call
from rlcli.rewards.tricks import trick_metrics
from rlcli.rollout.credit import assign_advantages, influence_metrics, make_minibatches
from rlcli.sampling.protocol import Request
from rlcli.sampling.vllm.candidates import MINUS_INFINITY
from rlcli.sampling.vllm.client import VllmClient
from rlcli.sampling.vllm.completions import CompletionFormat
from rlcli.sampling.vllm.registry import ServerRecord
from rlcli.system.event_loop import EventLoop
from rlcli.types import Batch, Episode, Group, Task, Turn

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP_SIZE, PROMPT_TOKENS, COMPLETION_TOKENS = 8, 500, 2000
COMMON_IDS = range(300, 10_000)  # These are mostly whole words.
CANDIDATE_COUNTS = (1, 1, 1, 1, 2, 2, 3, 5, 8, 16)  # What top-p leaves at a place, with 4 on average.


def made_up_choice(index, listed, generator):
    """With `listed` log-probs at each place, of which those that top-p has cut are minus infinity."""
    places = []
    for _ in range(COMPLETION_TOKENS):
        tokens = generator.sample(COMMON_IDS, max(listed, 1))
        logprobs = [-generator.expovariate(2)]
        if listed:
            shares = sorted((generator.random() for _ in range(generator.choice(CANDIDATE_COUNTS))), reverse=True)
            logprobs = [math.log(share / sum(shares)) for share in shares] + [float(MINUS_INFINITY)] * listed
        places.append({f"token_id:{token}": logprob for token, logprob in zip(tokens, logprobs, strict=False)})
    names = [next(iter(place)) for place in places]
    return {
        "index": index,
        "text": " word" * COMPLETION_TOKENS,
        "logprobs": {
            "text_offset": list(range(0, 13 * COMPLETION_TOKENS, 13)),
            "token_logprobs": [place[name] for place, name in zip(places, names, strict=True)],
            "tokens": names,
            "top_logprobs": places,
        },
        "finish_reason": "length",
        "stop_reason": None,
        "token_ids": [int(name.removeprefix("token_id:")) for name in names],
        "prompt_logprobs": None,
        "prompt_token_ids": generator.choices(COMMON_IDS, k=PROMPT_TOKENS),
    }


@contextmanager
def serving(listed):
    generator = random.Random(0)
    choices = [made_up_choice(index, listed, generator) for index in range(GROUP_SIZE)]
    reply = json.dumps({"object": "text_completion", "choices": choices}, separators=(",", ":")).encode()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response_only(200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield ServerRecord(*server.server_address)
        finally:
            process.kill()


class Clock:
    """Counts this process's CPU time. The garbage collector's is taken out of the part that it interrupts."""

    def __init__(self):
        self.seconds = Counter()
        self.collecting = 0.0

    def on_collection(self, phase, _):
        self.collecting += time.process_time() * (1 if phase == "stop" else -1)

    @contextmanager
    def part(self, name):
        started = time.process_time() - self.collecting
        yield
        self.seconds[name] += time.process_time() - self.collecting - started


async def sample(group, prompt, client, format, decoder, clock):
    request = Request(prompt, group.seed, shared_by=GROUP_SIZE)
    with clock.part("Receiving replies"):
        body = await client.complete(format.settings(request) | {"prompt": prompt.ids}, parse=bytes)
    with clock.part("Parsing replies"):
        completions = format.read(request, format.parse(body), version=0)
    with clock.part("Decoding text"):
        group.episodes = [Episode([Turn(prompt, one)], one.stop_reason, decoder.text(one.ids)) for one in completions]


def score(groups, clock):
    rewards = [Reward(0, "correct", takes_any=True), Reward(1, "format", required=("completions",))]
    with clock.part("Building and pickling reward calls"):
        for reward in rewards:
            pickle.dumps(make_call(reward, groups, total_steps=1))
    for episode in Batch(groups).episodes:
        episode.rewards = {reward.name: float(random.random() < 0.5) for reward in rewards}
        episode.total_reward = sum(episode.rewards.values())


def after_scoring(batch, config, folder, clock):
    credit = resolve.credit_spec(config)
    with clock.part("Advantages and samples"):
        assign_advantages(batch.groups, credit)
        minibatches = make_minibatches(batch, credit, steps_done=0)
    with clock.part("Metrics"):
        batch.metrics |= trick_metrics(batch.groups) | influence_metrics(batch, credit)
        metrics = step_metrics(batch, {}, seconds=1)
    diagnosis = Diagnosis(resolve.report_spec(config))
    for step in range(1, 100):
        diagnosis.add_step({"step": step, **metrics})
    with clock.part("The diagnosis, at step 100"):
        diagnosis.add_step({"step": 100, **metrics})
    with clock.part("Writing rollouts.jsonl"):
        append_rows(folder / ROLLOUTS, rollout_rows(1, batch))
    return minibatches


def run_step(count, top_p, tokenizer, folder, clock):
    trl = {"reward_funcs": ["a.correct", "a.format"], "max_completion_length": COMPLETION_TOKENS, "use_vllm": True}
    trl |= {"top_p": top_p, "temperature": 1 if top_p == 1 else 0.7}
    settings = {"base_model": TOKENIZER, "rl": "grpo", "learning_rate": 1e-6, "datasets": [{"path": "a/b"}]}
    (folder / "config.yaml").write_text(json.dumps(settings | {"trl": trl}))
    config = rlcli.load_config(folder / "config.yaml")
    renderer, decoder = Renderer(tokenizer, {}), CompletionDecoder(tokenizer, [tokenizer.eos_token_id], [])
    facts = SimpleNamespace(logprobs_mode="processed_logprobs", max_logprobs=math.inf)
    use = SimpleNamespace(corrects=True, banned_ids=())
    format = CompletionFormat(resolve.sampling_spec(config), decoder, facts, use)

    texts = [tokenizer.decode(random.choices(COMMON_IDS, k=PROMPT_TOKENS)) for _ in range(count)]
    groups = [Group(Task([{"role": "user", "content": text}], {"answer": "1"})) for text in texts]
    renderer.render(groups[0].task)  # This compiles the template.
    with clock.part("Rendering prompts"):
        prompts = renderer.render_all([group.task for group in groups])
    with serving(format.settings(Request(prompts[0], 0))["logprobs"]) as record, closing(EventLoop()) as loop:
        client = VllmClient(record, timeout=600, loop=loop)
        for group, prompt in zip(groups, prompts, strict=True):
            loop.run(sample(group, prompt, client, format, decoder, clock))
    score(groups, clock)
    minibatches = after_scoring(Batch(groups), config, folder, clock)
    held = psutil.Process().memory_info().rss
    with clock.part("Freeing the step"):
        del groups[:], minibatches
    return held


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--groups", type=int, default=1024)
    parser.add_argument("--top-p", type=float, default=1, help="Below 1, replies list each token's candidates.")
    arguments = parser.parse_args()

    random.seed(0)
    tokenizer, clock = AutoTokenizer.from_pretrained(TOKENIZER), Clock()
    gc.collect()
    gc.callbacks.append(clock.on_collection)
    before = psutil.Process().memory_info().rss
    with tempfile.TemporaryDirectory() as folder:
        held = run_step(arguments.groups, arguments.top_p, tokenizer, Path(folder), clock)
    clock.seconds["Collecting garbage"] = clock.collecting

    print(f"| {arguments.groups:,} x {GROUP_SIZE} x ({PROMPT_TOKENS} + {COMPLETION_TOKENS:,}) tokens | CPU seconds |")
    print("|---|---|")
    for name, seconds in [*clock.seconds.items(), ("All", clock.seconds.total())]:
        print(f"| {name} | {seconds:.2f} |")
    print(f"\nThe process grew by {(held - before) / 1e9:.2f} GB.")


if __name__ == "__main__":
    main()
