"""From samples to new weights."""
