"""What the benchmarks train on: models, prompts and rewards."""

import json
import random
import re
from pathlib import Path

SHOTS = 4  # With these, a GSM8K prompt has about 700 tokens.
NEW_TOKENS = {"short": 128, "long": 64}
RANDOM_PROMPT_TOKENS = {"short": 90, "long": 700}

# Layers, hidden size, intermediate size, heads, key heads and words, which the end token joins.
# The large ones have the shapes of Qwen2.5 and Qwen3, with a head of their own.
RANDOM_MODELS = {
    "random-tiny": (2, 64, 128, 4, 2, 512),
    "random-shallow": (1, 64, 128, 2, 2, 512),
    "random-small": (4, 256, 768, 4, 2, 2048),
    "random-0.5b": (24, 896, 4864, 14, 2, 151_935),
    "random-1.5b": (28, 1536, 8960, 12, 2, 151_935),
    "random-qwen3-0.6b": (28, 1024, 3072, 16, 8, 151_935),
}


def correctness(completions, answer, **kwargs):
    return [float(re.findall(r"\d+", c[0]["content"])[-1:] == [a]) for c, a in zip(completions, answer, strict=True)]


def variety(completion_ids, **kwargs):
    """Varies in nearly every group, so that no trainer can skip one."""
    return [len(set(ids)) / len(ids) + ids[0] % 7 / 7 for ids in completion_ids]


def prepare_model(name, folder):
    """A Hub id or a folder as it is, or a new random model, which needs no network and never ends a turn early."""
    if name not in RANDOM_MODELS:
        return name
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    layers, hidden, intermediate, heads, key_heads, vocabulary = RANDOM_MODELS[name]
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(vocabulary)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="<end>", pad_token="w0", chat_template=template
    )
    shape = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    shape |= {"model_type": "qwen3", "head_dim": 128} if "qwen3" in name else {"model_type": "llama"}
    config = AutoConfig.for_model(**shape, eos_token_id=vocabulary, max_position_embeddings=2**15)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # One constant feature, through which the end token always loses.
        model.model.embed_tokens.weight[:, 0] = 1
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[vocabulary, 0] = -10
    for part in (model, tokenizer):
        part.save_pretrained(Path(folder, "model"))
    return str(Path(folder, "model"))


def write_prompts(data, workload, folder, count=256, tokens=None):
    """`data` is GSM8K's Hub id, its train.jsonl, or `random`. Only random prompts can be given a length."""
    if data == "random":
        generator = random.Random(0)
        texts = [
            " ".join(f"w{generator.randrange(500)}" for _ in range(tokens or RANDOM_PROMPT_TOKENS[workload]))
            for _ in range(count)
        ]
        rows = [(text, "0") for text in texts]
    else:
        problems = _read_problems(data, SHOTS + count)
        shots = "".join(f"Question: {p['question']}\nAnswer: {p['answer']}\n\n" for p in problems[:SHOTS])
        start, end = (f"{shots}Question: ", "\nAnswer:") if workload == "long" else ("", "")
        rows = [(start + p["question"] + end, p["answer"].rpartition("####")[2].strip()) for p in problems[SHOTS:]]
    file = Path(folder, f"{workload}.jsonl")
    lines = (json.dumps({"prompt": [{"role": "user", "content": text}], "answer": answer}) for text, answer in rows)
    file.write_text("\n".join(lines))
    return str(file)


def _read_problems(data, count):
    if Path(data).is_file():
        return [json.loads(line) for line in Path(data).read_text().splitlines()[:count]]
    from datasets import load_dataset

    return list(load_dataset(data, "main", split=f"train[:{count}]"))


def base_config(model, data, output):
    return {
        "base_model": model,
        "output_dir": str(output),
        "overwrite_output_dir": True,
        "search_paths": [str(Path(__file__).parent)],
        "rl": "gdpo",
        "trl": {
            "reward_funcs": ["workloads.correctness", "workloads.variety"],
            "num_generations": 8,
            "beta": 0.001,
            "use_vllm": False,
        },
        "datasets": [{"path": data}],
        "shuffle_merged_datasets": False,
        "adapter": "lora",
        "lora_r": 8,
        "lora_alpha": 16,
        "lora_target_linear": True,
        "prompts_per_step": 2,
        "learning_rate": 1e-5,
        "lr_scheduler": "constant",
        "save_strategy": "no",
    }
