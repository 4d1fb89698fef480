"""What a running server can do, asked of the server itself, and whether that is enough for this run."""

from dataclasses import dataclass

from rlcli.sampling.vllm.client import RequestRefused, VllmClient
from rlcli.system.errors import UserError


@dataclass(frozen=True)
class Needs:
    model: str
    context_length: int


@dataclass(frozen=True)
class ServerFacts:
    model: str  # The name to put in requests.
    version: str
    dtype: str
    logprobs_mode: str
    max_logprobs: int  # -1 without a limit.
    max_lora_rank: int  # 0 without LoRA.
    has_nccl: bool
    can_sleep: bool
    replicas: int
    adapters: list[str]


def inspect_server(client: VllmClient, needs: Needs) -> ServerFacts:
    """Only reads, so a server that is refused is left as it was."""

    def refusal(cause: str) -> UserError:
        return UserError(
            f"The server at {client.url} {cause}. It was left alone. "
            "Start it with `rlcli vllm-serve` and this config, or choose another port."
        )

    try:
        cards = client.get("/v1/models")["data"]
        base = next(card for card in cards if not card.get("parent"))
        if needs.model not in (base["id"], base.get("root")) or base["id"].startswith(f"{needs.model}@"):
            raise refusal(f"serves `{base['id']}`, not `{needs.model}`")
        settings = client.get("/server_info", config_format="json")["vllm_config"]
        model = settings["model_config"]
        facts = ServerFacts(
            model=base["id"],
            version=client.get("/version")["version"],
            dtype=model["dtype"].removeprefix("torch."),
            logprobs_mode=model["logprobs_mode"],
            max_logprobs=model["max_logprobs"],
            max_lora_rank=(settings["lora_config"] or {}).get("max_lora_rank", 0),
            has_nccl=(settings.get("weight_transfer_config") or {}).get("backend") == "nccl",
            can_sleep=bool(model.get("enable_sleep_mode")),
            replicas=settings["parallel_config"]["data_parallel_size"],
            adapters=[card["id"] for card in cards if card.get("parent")],
        )
    except (RequestRefused, LookupError, TypeError, StopIteration):
        raise refusal("is not a vLLM server with the routes that update weights") from None
    if base["max_model_len"] < needs.context_length:
        raise refusal(f"takes {base['max_model_len']} tokens, but a prompt and completion need {needs.context_length}")
    return facts
