"""The one host for users' code: processes in which it can hang or crash without taking the run with it."""
