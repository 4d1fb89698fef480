"""Who uses which GPU, and how much of it. `planner.plan_devices` is a pure function of a workload and the GPUs."""
