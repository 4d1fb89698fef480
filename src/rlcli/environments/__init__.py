"""Environments and agents. Configs name the built-in environments as `rlcli.environments.<name>`."""
