"""Write games.jsonl: games of a player who guesses at random. They show the form of a reply, and no strategy."""

import json
import random
from pathlib import Path

from game import HIGHEST, GuessTheNumber


def blind_game(seed):
    game, guesses = GuessTheNumber(), random.Random(f"guesses {seed}")
    messages, observation, is_done = [], game.reset(seed), False
    while not is_done:
        guess = str(guesses.randint(1, HIGHEST))
        messages += [{"role": "user", "content": observation}, {"role": "assistant", "content": guess}]
        observation, _, is_done = game.step(guess)
    return {"messages": messages}


if __name__ == "__main__":
    lines = (json.dumps(blind_game(seed)) + "\n" for seed in range(48))
    Path(__file__).with_name("games.jsonl").write_text("".join(lines))
