"""Functions that the model may call. Configs name the built-in ones as `rlcli.tools.python` and `rlcli.tools.mcp`."""

from rlcli.tools.mcp_tools import mcp
from rlcli.tools.sandbox import python

__all__ = ["mcp", "python"]
