"""A column's value as text. Reward workers import this, so it imports no heavy library."""

import math
from decimal import Decimal
from typing import Any


def cell_text(value: Any) -> str:
    """A value as a person would write it, and nothing for a blank. A gap makes pandas save 18 as 18.0, or as NaN."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        return format(Decimal(repr(value)).normalize(), "f")
    return str(value).strip()
