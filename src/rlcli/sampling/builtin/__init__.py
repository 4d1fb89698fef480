"""The built-in sampler: the policy itself, in the training processes, on any device."""
