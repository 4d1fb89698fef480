"""Axolotl's keys that are not in the schema. Each is translated, without effect, or refused."""
