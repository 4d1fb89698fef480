"""What every part needs of the operating system: errors, signals, processes, addresses, secrets and seeds."""
