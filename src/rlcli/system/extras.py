"""Libraries that only some runs need, and that come with one of rlcli's extras."""

from collections.abc import Iterator
from contextlib import contextmanager

from rlcli.system.errors import UserError


@contextmanager
def needing_extra(extra: str) -> Iterator[None]:
    """Goes around the imports of an extra's libraries."""
    try:
        yield
    except ImportError as error:
        raise UserError(
            f"this needs rlcli's `{extra}` extra ({error}). In a clone of rlcli, run `pip install '.[{extra}]'`."
        ) from None
