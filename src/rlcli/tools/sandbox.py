"""The built-in Python tool: model-written code in a subprocess with limits, inside bubblewrap."""

from collections.abc import Callable

from rlcli.workers.sandbox import open_sandbox


def python(timeout: float = 10, memory_mb: int = 1024, sandbox: bool = True) -> Callable[[str], str]:
    """Make the tool. With `sandbox: false`, the code can read your files and reach the network."""
    runner = open_sandbox("the Python tool", timeout, memory_mb, is_confined=sandbox)

    def python(code: str) -> str:
        """Run Python code and return what it prints. Nothing is kept between calls.

        Args:
            code: The program.
        """
        return runner.run(code)

    return python
