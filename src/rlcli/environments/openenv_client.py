"""An environment on an OpenEnv server: the model's text becomes an action, and an observation becomes text."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rlcli.environments.adapting import refuse_unknown, without_thinking
from rlcli.system.errors import UserError
from rlcli.system.extras import needing_extra

if TYPE_CHECKING:
    from rlcli.environments.openenv_connection import Connection

# pydantic's names for the complaints about a field that no text could satisfy.
NOT_FOR_TEXT = ("extra_forbidden", "dict_type", "list_type", "tuple_type", "set_type", "model_type")


def openenv(
    url: str,
    action_field: str | None = None,
    fixed_fields: dict[str, Any] | None = None,
    observation_field: str | None = None,
    reset_kwargs: dict[str, Any] | None = None,
    headers: dict[str, str] | None = None,
    connect_timeout: float = 10,
) -> "RemoteEnvironment":
    """The reply goes into `action_field`. Without one, the model writes the action's fields as a JSON object."""
    with needing_extra("openenv"):
        from rlcli.environments.openenv_connection import Connection

    for key, value in {"fixed_fields": fixed_fields, "reset_kwargs": reset_kwargs, "headers": headers}.items():
        if not isinstance(value, dict | None):
            raise UserError(f"`{key}` is not a mapping. Write it as `{key}: {{name: value}}`.")
    if action_field in (fixed_fields or {}):
        raise UserError(
            f"`{action_field}` is the `action_field`, which the model fills. Take it out of `fixed_fields`."
        )
    headers = {name: str(value) for name, value in (headers or {}).items()}
    connection = Connection(str(url), headers, connect_timeout)
    return RemoteEnvironment(connection, action_field, fixed_fields or {}, observation_field, reset_kwargs or {})


@dataclass
class RemoteEnvironment:
    connection: "Connection"
    action_field: str | None
    fixed_fields: dict[str, Any]
    observation_field: str | None
    reset_kwargs: dict[str, Any]

    def reset(self, seed: int) -> str:
        data, error_code = self.connection.reset({"seed": seed} | self.reset_kwargs)
        if error_code == "VALIDATION_ERROR":
            complaints = _listed(data.get("errors", []))
            raise UserError(f"{self.connection.server} refuses to reset ({complaints}). Check `reset_kwargs`.")
        if error_code:
            raise RuntimeError(f"{self.connection.server} failed to reset ({error_code}): {data.get('message')}")
        if self.observation_field:
            owner = f"`observation_field`: the observation of {self.connection.server}"
            refuse_unknown([self.observation_field], data["observation"], owner, "field")
        return self._as_text(data["observation"])

    def step(self, reply: str) -> tuple[str, float | None, bool]:
        written = self._written_fields(without_thinking(reply))
        if written is None:
            return "Error: Write the action as a JSON object.", None, False
        action = written | self.fixed_fields
        data, error_code = self.connection.request("step", action)
        if error_code == "VALIDATION_ERROR":
            complaints = data.get("errors", [])
            self._refuse_bad_mapping(complaints, action)
            return f"Error: The action is not valid ({_listed(complaints)}).", None, False
        if error_code:
            # Environments raise on illegal moves, and the session survives that. After other errors it is gone.
            return f"Error: {data.get('message')}", None, error_code != "EXECUTION_ERROR"
        reward = data.get("reward")
        if reward is not None:
            reward = float(reward)
        return self._as_text(data["observation"]), reward, bool(data.get("done"))

    def close(self) -> None:
        self.connection.close()

    def _written_fields(self, reply: str) -> dict[str, Any] | None:
        if self.action_field:
            return {self.action_field: reply}
        return _last_json_object(reply)

    def _as_text(self, observation: dict[str, Any]) -> str:
        # `metadata` is for the trainer, and may give the answer away.
        fields = {name: value for name, value in observation.items() if name != "metadata"}
        shown: Any = fields
        if self.observation_field:
            shown = observation.get(self.observation_field, fields)
        elif len(fields) == 1:
            [shown] = fields.values()
        if isinstance(shown, str):
            return shown
        return json.dumps(shown, ensure_ascii=False)

    def _refuse_bad_mapping(self, complaints: list[dict[str, Any]], action: dict[str, Any]) -> None:
        ours = [complaint for complaint in complaints if self._is_fault_of_mapping(complaint, action)]
        if not ours:
            return
        message = f"{self.connection.server} refuses the action ({_listed(ours)})."
        if fields := self.connection.action_fields():
            message += f" Its actions have these fields: {', '.join(fields)}."
        raise UserError(f"{message} Change `action_field` or `fixed_fields`.")

    def _is_fault_of_mapping(self, complaint: dict[str, Any], action: dict[str, Any]) -> bool:
        """Whether the server would complain whatever the model wrote."""
        if not complaint.get("loc"):  # A rule about several fields, which the model's may have broken.
            return False
        field = complaint["loc"][0]
        if field in self.fixed_fields:
            return True
        if not self.action_field:
            return False
        if field == self.action_field:
            return len(complaint["loc"]) == 1 and complaint.get("type") in NOT_FOR_TEXT
        # An environment may also validate objects of its own, which it builds from the model's text.
        return complaint.get("type") == "missing" and complaint.get("input") == action


def _listed(complaints: list[dict[str, Any]]) -> str:
    described = []
    for complaint in complaints:
        place = ".".join(map(str, complaint.get("loc", []))) or "action"
        described.append(f"`{place}`: {complaint.get('msg')}")
    return "; ".join(described)


def _last_json_object(text: str) -> dict[str, Any] | None:
    """Models put prose and code fences around their JSON."""
    found = None
    position = 0
    while (start := text.find("{", position)) >= 0:
        try:
            found, position = json.JSONDecoder().raw_decode(text, start)
        except ValueError:
            position = start + 1
        except RecursionError:
            return None
    return found
