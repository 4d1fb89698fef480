"""Guess a number from 1 to 7 in three tries. Without the hints that wins 3 games in 7, and with them all."""

import random
import re

RULES = "Guess my number from 1 to 7."
HIGHEST, TRIES = 7, 3


class GuessTheNumber:
    def reset(self, seed: int) -> str:
        self.number = random.Random(seed).randint(1, HIGHEST)
        self.low, self.high = 1, HIGHEST  # What the hints so far leave.
        self.tries_left = TRIES
        return RULES

    def step(self, reply: str) -> tuple[str, dict[str, float], bool]:
        if not re.fullmatch("[1-7]", reply.strip()):
            return "That is no guess.", {"won": 0, "wasted": self.tries_left}, True
        guess = int(reply)
        self.tries_left -= 1
        rewards = {"won": guess == self.number, "wasted": not self.low <= guess <= self.high}
        if guess == self.number:
            return "Right!", rewards, True
        if guess < self.number:
            self.low = max(self.low, guess + 1)
        else:
            self.high = min(self.high, guess - 1)
        return "Higher." if guess < self.number else "Lower.", rewards, self.tries_left == 0
