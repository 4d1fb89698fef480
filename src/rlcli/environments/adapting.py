"""What the adapters for other libraries' environments have in common."""

from collections.abc import Collection, Iterable, Sequence

from rlcli.system.errors import UserError, did_you_mean


def refuse_unknown(given: Iterable[str], known: Collection[str], owner: str, kind: str) -> None:
    for name in given:
        if name not in known:
            listed = ", ".join(known) or "none"
            raise UserError(f"{owner} has no {kind} `{name}`.{did_you_mean(str(name), known)} It has: {listed}.")


def as_list(names: str | Sequence[str], key: str) -> list[str]:
    """A config may give one name without brackets."""
    if isinstance(names, str):
        return [names]
    if not isinstance(names, Sequence) or not names:
        raise UserError(f"`{key}` is {names!r}. Give a name, or a list of at least one.")
    return list(map(str, names))


def without_thinking(reply: str) -> str:
    """A move that the model only considers must not be played."""
    return reply.rpartition("</think>")[2].strip()
