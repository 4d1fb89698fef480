"""Bring a server up to date, and prove that it is. `proof.py` explains the proof.

A sync has three stages, so that several servers can go through the slow one at the same time:

1. `prepare`, on the main thread, gathers the weights. Servers share that work through one `Shipment`.
2. The delivery has the server load them, and collects its evidence. It does not touch the model.
3. `prove`, on the main thread, judges the evidence, and challenges the server if it is not enough.
"""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import torch

from rlcli.models.weights import GatheredPolicy, has_plain_adapter
from rlcli.sampling.vllm import gpt_oss, proof, transfer
from rlcli.sampling.vllm.command import importable_version
from rlcli.sampling.vllm.connection import Connection
from rlcli.sampling.vllm.nccl import NcclTransfer
from rlcli.sampling.vllm.proof import Answer, ChecksumProof, GapCheck, Reading, SyncProbe
from rlcli.sampling.vllm.shipment import Adapter, AllWeights, Shipment
from rlcli.sampling.vllm.standalone.rlcli_checksums import Checksums, by_part
from rlcli.system.errors import RunError


class Evidence(NamedTuple):
    held: list[Checksums]  # By each replica.
    reading: Reading


class WeightSync:
    """The proofs' history outlives a restart of the server, and `_attach` resets the rest."""

    route: str  # For the user.
    _full: transfer.FileTransfer | NcclTransfer
    _adapter: transfer.AdapterTransfer | None

    def __init__(self, connection: Connection, policy: GatheredPolicy) -> None:
        self._connection = connection
        self._policy = policy
        self._probe = SyncProbe(connection)
        self._gap_check = GapCheck()
        self._base_proof, self._adapter_proof = ChecksumProof(), ChecksumProof()
        self._scratch = ExitStack()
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
        self._full = transfer.FileTransfer(client, base_size)
        if uses_nccl:
            self._full = NcclTransfer(client, connection.server.record, base_size)
        kind = "merged" if policy.has_adapter else "full"
        self.route = f"{kind} weights, through {'NCCL' if uses_nccl else place}"
        if sends_adapter:
            self.route = f"the adapter alone, through {place}"
        for name in facts.adapters:
            if name.startswith(transfer.ADAPTER_PREFIX):
                transfer.unload_adapter(client, name)

    def prepare(self, shipment: Shipment) -> Callable[[], Evidence]:
        """Do what needs the model. Returns the delivery, which needs only the server and may run on any thread."""
        if self._adapter and not self._base_is_stale:
            return partial(self._deliver_adapter, self._adapter, shipment.adapter(self._dtype), shipment.version)
        return partial(self._deliver_all, self._start_sending(self._all_weights(shipment)))

    def prove(self, shipment: Shipment, evidence: Evidence) -> float | None:
        """The gap between the server's log-probs and the trainer's, or None if it still lacks its adapter."""
        if self._adapter and not self._base_is_stale:
            self._prove_adapter(self._adapter, shipment, evidence)
        else:
            self._prove_all(shipment, evidence)
        self._answers = evidence.reading.answers
        if self._adapter and self._base_is_stale:
            self._base_is_stale, self._answers = False, []
            return None
        gap = self._probe.gap(evidence.reading, shipment.probe_scores)
        is_float32 = self._dtype == self._policy.policy.hardware.dtype == torch.float32
        self._gap_check.judge(gap, shipment.version, is_float32)
        return gap

    def _all_weights(self, shipment: Shipment) -> AllWeights:
        return shipment.all_weights(self._dtype, merged=self._adapter is None)

    def _deliver_all(self, finish_sending: Callable[[], None]) -> Evidence:
        finish_sending()
        return Evidence(self._connection.checksums(), self._probe.read())

    def _prove_all(self, shipment: Shipment, evidence: Evidence) -> None:
        weights, answers = self._all_weights(shipment), evidence.reading.answers
        is_proved = self._base_proof.judge(by_part(weights.checksums.items()), evidence.held, shipment.version)
        # Running requests must never meet weights that were changed on purpose.
        may_challenge = self._connection.use.versions_in_flight == 1 or self._is_first_sync
        if not is_proved and may_challenge and self._may_be_stale(answers):
            self._challenge_all(weights, answers, shipment.version)

    def _challenge_all(self, weights: AllWeights, answers: list[Answer], version: int) -> None:
        """Send altered weights, and then the real ones again. The server's answers must change both times."""

        def answers_with(sent: AllWeights) -> list[Answer]:
            with closing(sent):
                finish_sending = self._start_sending(sent)
                finish_sending()
            return self._probe.read().answers

        weights.close()  # The scratch folder has room for one copy.
        challenged = answers_with(AllWeights(self._policy, self._dtype, weights.merged, is_challenge=True))
        restored = answers_with(weights)
        self._require_change(answers, challenged, version)
        self._require_change(challenged, restored, version)

    def _deliver_adapter(self, route: transfer.AdapterTransfer, adapter: Adapter, version: int) -> Evidence:
        connection = self._connection
        connection.wake()
        if connection.sleeps:
            base_held = connection.checksums()
            if base_held and self._base_held and base_held != self._base_held:
                raise proof.stale(version, "its base weights are not those that it fell asleep with")
            self._base_held = base_held or self._base_held

        name = route.send(adapter.matrices, version)
        connection.request_fields = connection.request_fields | {"model": name}
        reading = self._probe.read()  # First, as a request loads the adapter into the slot that checksums read.
        return Evidence(connection.checksums(adapter=name), reading)

    def _prove_adapter(self, route: transfer.AdapterTransfer, shipment: Shipment, evidence: Evidence) -> None:
        adapter, version, answers = shipment.adapter(self._dtype), shipment.version, evidence.reading.answers
        proof.check_adapter_is_applied(adapter.checksums, evidence.held, version)
        is_proved = self._adapter_proof.judge(adapter.checksums, evidence.held, version)

        # Checksums show that an adapter is loaded, and not that requests use it. This challenge costs little.
        should_differ = self._adapter_proof.has_changed or self._is_first_sync
        if not is_proved or (should_differ and self._may_be_stale(answers)):
            with route.on_trial({key: proof.challenge(matrix) for key, matrix in adapter.matrices.items()}) as trial:
                self._require_change(answers, self._probe.read(adapter=trial).answers, version)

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

    def _start_sending(self, weights: AllWeights) -> Callable[[], None]:
        """Returns the rest of the work, which needs no model. NCCL sends each weight as it is gathered."""
        route = self._full
        if isinstance(route, NcclTransfer):
            self._open_for_weights()
            route.send(weights.gather)
            self._go_on_with(weights)  # At once, or it would stay paused while the other servers get theirs.
            return lambda: None
        return partial(self._load_files, route, weights.files_for(self.folder), weights)

    def _load_files(self, route: transfer.FileTransfer, folder: Path, weights: AllWeights) -> None:
        self._open_for_weights()
        route.load(folder)
        self._go_on_with(weights)

    def _open_for_weights(self) -> None:
        self._connection.wake_weights()
        if self._connection.use.versions_in_flight > 1:
            self._connection.client.post("/pause", mode="keep", clear_cache=False)

    def _go_on_with(self, weights: AllWeights) -> None:
        connection, client = self._connection, self._connection.client
        if weights.sinks:
            gpt_oss.send_sinks(client, weights.sinks)
        # Running requests may hold the cache, so it cannot always be cleared. A new salt hides it from later ones.
        connection.request_fields = connection.request_fields | {"cache_salt": uuid4().hex}
        connection.wake()
        client.post("/resume" if connection.use.versions_in_flight > 1 else "/reset_prefix_cache")

    def close(self) -> None:
        """Leave a server that lives on as we would like to find it."""
        with self._scratch, suppress(RunError):
            if self._connection.client.is_healthy():
                self._full.close()
                if self._adapter:
                    self._adapter.close()
