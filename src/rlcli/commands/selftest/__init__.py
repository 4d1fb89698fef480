"""`rlcli selftest`: checks of rlcli on this machine's devices, with a model that is made on the spot."""
