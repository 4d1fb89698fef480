"""Write train.jsonl and test.jsonl: made-up orders in plain words, each with the JSON that a shop would store.

Only a few training rows have their JSON written out, as labels are dear. The others serve RL, which needs only a check.
"""

import json
import random
from pathlib import Path

CUSTOMERS = [
    "Ana",
    "Ben",
    "Chen",
    "Dara",
    "Eli",
    "Femi",
    "Gita",
    "Hugo",
    "Ines",
    "Jon",
    "Kira",
    "Luis",
    "Mona",
    "Nils",
    "Omar",
    "Pia",
    "Ravi",
    "Sara",
    "Tom",
    "Uma",
]
ITEMS = [
    "lamp",
    "chair",
    "mug",
    "pen",
    "towel",
    "plate",
    "clock",
    "rug",
    "vase",
    "spoon",
    "kettle",
    "pillow",
    "candle",
    "basket",
    "mirror",
    "blanket",
]
CITIES = ["Oslo", "Lima", "Cairo", "Tokyo", "Paris", "Rome", "Delhi", "Seoul", "Dublin", "Nairobi", "Quito", "Hanoi"]
NUMBERS = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]
WORDINGS = [
    "{customer} in {city} wants {count} {item}s.",
    "Send {count} {item}s to {customer}, who lives in {city}.",
    "{customer} moved from {other_city} to {city}, and needs {count} {item}s there.",
    "{other_customer} says that {customer} of {city} has ordered {count} {item}s.",
    "Not {other_count} but {count} {item}s, please, for {customer} in {city}.",
    "{customer} ({city}) returned a {other_item} and asks for {count} {item}s.",
]
TRAINING_ROWS, WRITTEN_OUT, TEST_ROWS = 400, 24, 48


def order(generator: random.Random) -> dict[str, object]:
    values = {}
    for name, choices in (("customer", CUSTOMERS), ("item", ITEMS), ("city", CITIES), ("count", NUMBERS)):
        values[name], values[f"other_{name}"] = generator.sample(choices, 2)
    facts = {name: values[name] for name in ("customer", "city", "item")} | {
        "count": NUMBERS.index(values["count"]) + 2
    }
    return {"order": generator.choice(WORDINGS).format(**values), "facts": facts}


if __name__ == "__main__":
    generator = random.Random(0)
    rows = [order(generator) for _ in range(TEST_ROWS + TRAINING_ROWS)]
    for row in rows[: TEST_ROWS + WRITTEN_OUT]:
        row["reply"] = json.dumps(row["facts"])
    for name, part in (("test.jsonl", rows[:TEST_ROWS]), ("train.jsonl", rows[TEST_ROWS:])):
        Path(__file__).with_name(name).write_text("".join(json.dumps(row) + "\n" for row in part))
