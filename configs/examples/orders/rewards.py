import json


def same_facts(completions, facts):
    """1 if the reply is a JSON object with just the order's facts, and otherwise 0."""
    return [float(_parsed(messages[-1]["content"]) == own) for messages, own in zip(completions, facts, strict=True)]


def _parsed(text):
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
