"""Bring a server up to date, and prove that it is. `proof.py` explains the proof."""

from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from uuid import uuid4

import torch
from torch import Tensor

from rlcli.models.weights import GatheredPolicy, has_plain_adapter
from rlcli.sampling.vllm import gpt_oss, proof, transfer
from rlcli.sampling.vllm.command import importable_version
from rlcli.sampling.vllm.connection import Connection
from rlcli.sampling.vllm.nccl import NcclTransfer
from rlcli.sampling.vllm.proof import Answer, ChecksumProof, GapCheck, SyncProbe
from rlcli.sampling.vllm.standalone.rlcli_checksums import Checksums, by_part, checksum
from rlcli.system.errors import RunError


class WeightSync:
    """`update` is the sync. The proofs' history outlives a restart of the server, and `_attach` resets the rest."""

    route: str  # For the user.
    _full: transfer.FileTransfer | NcclTransfer
    _adapter: transfer.AdapterTransfer | None

    def __init__(self, connection: Connection, policy: GatheredPolicy) -> None:
        self._connection = connection
        self._policy = policy
        self._probe = SyncProbe(connection, policy)
        self._gap_check = GapCheck()
        self._base_proof, self._adapter_proof = ChecksumProof(), ChecksumProof()
        self._scratch = ExitStack()
        self._is_gpt_oss = policy.policy.causal_lm.config.model_type == gpt_oss.MODEL_TYPE
        self._sinks: dict[str, list[float]] = {}
        self._attach()

    def attach_after_restart(self) -> None:
        self._full.close()
        self._attach()

    def _attach(self) -> None:
        connection, policy = self._connection, self._policy.policy
        client, facts, use = connection.client, connection.facts, connection.use
        self._dtype: torch.dtype = getattr(torch, facts.dtype)
        self._answers: list[Answer] = []  # The replicas' answers to the latest probe.
        self._base_held: list[Checksums] = []  # Under an adapter the base weights must never change.
        self._base_is_stale = use.base_differs or not connection.has_original_weights
        sends_adapter = has_plain_adapter(policy.model, facts.max_lora_rank)
        # The engine's wire format changes between versions.
        uses_nccl = use.has_own_gpus and facts.has_nccl and importable_version() == facts.version

        base_size, size = use.base_parameters * self._dtype.itemsize, 0
        if sends_adapter:
            trained = sum(parameter.numel() for parameter in policy.trained_parameters().values())
            size = trained * self._dtype.itemsize * (use.versions_in_flight + 1)
        if not uses_nccl and (self._base_is_stale or not sends_adapter):
            size += base_size
        self._scratch.close()
        self.folder, place = self._scratch.enter_context(transfer.scratch_for(connection, size))
        self._adapter = transfer.AdapterTransfer(client, self.folder, use.versions_in_flight) if sends_adapter else None
        self._full = transfer.FileTransfer(client, self.folder, base_size)
        if uses_nccl:
            self._full = NcclTransfer(client, connection.server.record, base_size)
        kind = "merged" if policy.has_adapter else "full"
        self.route = f"{kind} weights, through {'NCCL' if uses_nccl else place}"
        if sends_adapter:
            self.route = f"the adapter alone, through {place}"
        for name in facts.adapters:
            if name.startswith(transfer.ADAPTER_PREFIX):
                transfer.unload_adapter(client, name)

    def update(self, version: int) -> float:
        """Wake the server with the current weights. Returns the gap between its log-probs and the trainer's."""
        gap = self._update_adapter(self._adapter, version) if self._adapter else self._update_all(version)
        is_float32 = self._dtype == self._policy.policy.hardware.dtype == torch.float32
        self._gap_check.judge(gap, version, is_float32)
        return gap

    def _update_all(self, version: int) -> float:
        sent: Checksums = {}
        self._send_all(lambda: self._weights(checksums=sent))
        is_proved = self._base_proof.judge(by_part(sent.items()), self._connection.checksums(), version)
        answers, gap = self._probe.read()
        # Running requests must never meet weights that were changed on purpose.
        may_challenge = self._connection.use.versions_in_flight == 1 or self._is_first_sync
        if not is_proved and may_challenge and self._may_be_stale(answers):
            self._challenge_all(answers, version)
        self._answers = answers
        return gap

    def _challenge_all(self, answers: list[Answer], version: int) -> None:
        """Send altered weights, and then the real ones again. The server's answers must change both times."""
        self._send_all(lambda: self._weights(is_challenge=True))
        challenged = self._probe.answers()
        self._send_all(self._weights)
        self._require_change(answers, challenged, version)
        self._require_change(challenged, self._probe.answers(), version)

    def _update_adapter(self, adapter: transfer.AdapterTransfer, version: int) -> float:
        connection = self._connection
        if self._base_is_stale:
            self._update_all(version)  # Under an adapter, this sends the base weights alone.
            self._base_is_stale, self._answers = False, []
        connection.wake()
        if connection.sleeps:
            base_held = connection.checksums()
            if base_held and self._base_held and base_held != self._base_held:
                raise proof.stale(version, "its base weights are not those that it fell asleep with")
            self._base_held = base_held or self._base_held

        matrices = self._policy.adapter_weights(self._dtype)
        name = adapter.send(matrices, version)
        connection.request_fields = connection.request_fields | {"model": name}
        answers, gap = self._probe.read()  # First, as a request loads the adapter into the slot that checksums read.
        sent = by_part((key, checksum(matrix)) for key, matrix in matrices.items())
        held = connection.checksums(adapter=name)
        proof.check_adapter_is_applied(sent, held, version)
        is_proved = self._adapter_proof.judge(sent, held, version)

        # Checksums show that an adapter is loaded, and not that requests use it. This challenge costs little.
        should_differ = self._adapter_proof.has_changed or self._is_first_sync
        if not is_proved or (should_differ and self._may_be_stale(answers)):
            with adapter.on_trial({key: proof.challenge(matrix) for key, matrix in matrices.items()}) as trial:
                self._require_change(answers, self._probe.answers(adapter=trial), version)
        self._answers = answers
        return gap

    @property
    def _is_first_sync(self) -> bool:
        return not self._answers

    def _may_be_stale(self, answers: list[Answer]) -> bool:
        return self._is_first_sync or bool(proof.repeating(self._answers, answers))

    def _require_change(self, before: list[Answer], after: list[Answer], version: int) -> None:
        if replicas := proof.repeating(before, after):
            who = f"replica {replicas[0]}" if len(before) > 1 else "it"
            what = "an adapter that was" if self._adapter and not self._base_is_stale else "weights that were"
            raise proof.stale(version, f"{who} gives the very same log-probs with {what} changed on purpose")

    def _weights(
        self, checksums: Checksums | None = None, is_challenge: bool = False
    ) -> Generator[tuple[str, Tensor], None, None]:
        """All weights, or the base under an adapter that travels alone. `checksums` is filled in on the way."""
        with closing(self._policy.weights(self._dtype, merged=self._adapter is None)) as weights:
            for name, tensor in weights:
                if checksums is not None and tensor.is_floating_point():
                    checksums[name] = checksum(tensor)
                if is_challenge:
                    tensor = proof.challenge(tensor)
                if not self._is_gpt_oss:
                    yield name, tensor
                    continue
                if name.endswith(".sinks"):
                    self._sinks[name] = tensor.tolist()
                yield from gpt_oss.one_expert_at_a_time(name, tensor)

    def _send_all(self, weights: transfer.Weights) -> None:
        connection, client = self._connection, self._connection.client
        is_in_flight = connection.use.versions_in_flight > 1
        connection.wake_weights()
        if is_in_flight:
            client.post("/pause", mode="keep", clear_cache=False)
        self._full.send(weights)
        if self._sinks:
            gpt_oss.send_sinks(client, self._sinks)
        # Running requests may hold the cache, so it cannot always be cleared. A new salt hides it from later ones.
        connection.request_fields = connection.request_fields | {"cache_salt": uuid4().hex}
        connection.wake()
        client.post("/resume" if is_in_flight else "/reset_prefix_cache")

    def close(self) -> None:
        """Leave a server that lives on as we would like to find it."""
        with self._scratch, suppress(RunError):
            if self._connection.client.is_healthy():
                self._full.close()
                if self._adapter:
                    self._adapter.close()
