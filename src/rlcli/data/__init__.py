"""From datasets to tasks, and from tasks to tokens."""
