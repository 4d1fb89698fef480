"""Transforms that turn a row of scenes.jsonl into a picture with a question. A row has a `count` and a `seed`."""

import random

from PIL import Image, ImageDraw

SIDE, CELL = 512, 128
COLOURS = ("red", "blue", "green", "orange", "purple")
QUESTION = "How many circles are in the picture? Answer with a number."


def drawn(config):
    return lambda row: _task(row, row["count"])


def blank(config):
    """The control. Its answers are the same, but nothing in its pictures shows them."""
    return lambda row: _task(row, 0)


def _task(row, circles):
    generator = random.Random(row["seed"])
    picture = Image.new("RGB", (SIDE, SIDE), "white")
    picture.putpixel(divmod(row["seed"], SIDE), (254, 254, 254))  # Equal pictures would not count as held out.
    cells = [(left, top) for left in range(0, SIDE, CELL) for top in range(0, SIDE, CELL)]
    for left, top in generator.sample(cells, circles):
        radius = generator.randint(25, 45)
        centre = [start + generator.randint(radius + 5, CELL - radius - 5) for start in (left, top)]
        ImageDraw.Draw(picture).circle(centre, radius, fill=generator.choice(COLOURS))
    return {"prompt": [{"role": "user", "content": QUESTION}], "image": picture}
