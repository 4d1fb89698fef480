"""Run the user's code where it can hang or crash without taking the run with it."""
