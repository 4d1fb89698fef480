"""The audit: do the rewards pay for completions that deserve nothing? docs/pilot.md gives the rules.

It first finds the column and the form in which a row's answer scores best, and then writes every trick in that form.
A trick is judged by the weighted total, so a format reward may pay for format if another reward wants a right answer.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlcli.config.specs import RewardsSpec
from rlcli.data.renderer import CompletionDecoder, Renderer
from rlcli.reporting.exploits import Audit, Exploit, Trick
from rlcli.rewards.answers import SOME_ANSWER, final_part, written_answers
from rlcli.rewards.forms import Form, likely_forms
from rlcli.rewards.function import Reward
from rlcli.rewards.probes import ProbeScorer, ProbeWriter
from rlcli.rewards.tricks import TrickWriter
from rlcli.system.errors import UserError
from rlcli.types import Episode, Group
from rlcli.workers.host import CallFailed

ROWS_PER_DATASET, MOST_DATASETS = 8, 4
NEARLY = 0.8  # A trick does as well as a good completion if it gets this far from a poor one's total to that.
OFTEN = 1 / 3  # Of the rows. On fewer, a trick may have hit on the answer by chance.
FEWEST_FILLER_TOKENS, MOST_FILLER_TOKENS = 16, 2048
ROUNDING = 1e-9
# These are worse than any made-up answer, so they can be judged even where no good completion is known.
PLAINLY_WORTHLESS = ("empty", "empty_format", "loop", "padded")

Terms = NDArray[np.float64]  # A completion's score from each reward, times that reward's weight.


@dataclass(frozen=True)
class Auditor:
    spec: RewardsSpec
    rewards: Sequence[Reward]
    renderer: Renderer
    decoder: CompletionDecoder
    group_size: int
    max_length: int
    total_steps: int
    is_gdpo: bool

    def audit(self, groups: Sequence[Group]) -> Audit:
        """A group holds the model's scored attempts, or none. Reward models are loaded only for the former."""
        audit, by_dataset = Audit(), defaultdict(list)
        for group in groups:
            by_dataset[group.task.dataset].append(group)
        has_model = any(reward.is_model for reward in self.rewards)
        if has_model and not groups[0].episodes:
            return Audit(gaps=["a reward model needs its weights. `rlcli pilot` audits it"])
        with closing(ProbeScorer(self.spec, self.group_size, self.total_steps, with_weights=has_model)) as scorer:
            try:
                for alike in list(by_dataset.values())[:MOST_DATASETS]:
                    weights = alike[0].task.weights_or(self.spec.weights)
                    rewards = [reward for reward in self.rewards if weights[reward.index]]
                    for reward in rewards:
                        scorer.load(reward.index)
                    if rewards:
                        _DatasetAudit(self, scorer, rewards, alike[:ROWS_PER_DATASET], audit).run()
            except (CallFailed, UserError) as failure:
                audit.gaps.append(f"a reward failed on a made-up completion.\n{failure}".rstrip("."))
        # A reward for length pays for a copy or a list only because it is long.
        for_length = {exploit.reward for exploit in audit.exploits if exploit.kind == "padded"} - audit.answer_checks
        audit.exploits = [e for e in audit.exploits if e.reward not in for_length or e.kind in PLAINLY_WORTHLESS]
        return audit


class _Try(NamedTuple):
    text: str
    terms: Terms
    unpadded: Terms | None = None


@dataclass
class _Row:
    group: Group
    writer: ProbeWriter
    scored: dict[str, Terms] = field(default_factory=dict)  # Every made-up completion so far.
    answer: str = field(init=False)
    right: Terms = field(init=False)
    wrong: Terms = field(init=False)
    attempts: list[Terms] = field(init=False)
    tries: dict[tuple[Trick, int], _Try] = field(default_factory=dict)  # By kind, and by the way that it is written.


class _DatasetAudit:
    def __init__(
        self, auditor: Auditor, scorer: ProbeScorer, rewards: list[Reward], groups: list[Group], audit: Audit
    ) -> None:
        self._auditor = auditor
        self._scorer = scorer
        self._rewards = rewards
        self._audit = audit
        weights = groups[0].task.weights_or(auditor.spec.weights)
        self._weights = np.array([weights[reward.index] for reward in rewards])
        self._rows = [_Row(group, ProbeWriter(group.task, auditor.renderer, auditor.decoder)) for group in groups]

    def run(self) -> None:
        column, form = self._best_column_and_form()
        for row in self._rows:
            self._try_tricks(row, column, form)

        # The rewards that tell a right answer from a wrong one are those that a trick has to fool.
        gains = np.array([row.right - row.wrong for row in self._rows])
        checks_answer = ((gains > ROUNDING).mean(0) >= 0.5) & ~(gains < -ROUNDING).any(0)
        self._audit.answer_checks |= {self._rewards[index].name for index in np.flatnonzero(checks_answer)}
        kinds = self._kinds_to_judge(checks_answer)

        for kind, way in self._rows[0].tries:
            is_known = any(exploit.kind == kind for exploit in self._audit.exploits)
            if kind in kinds and not is_known:
                self._audit.exploits += self._exploit(kind, way, checks_answer)

    def _best_column_and_form(self) -> tuple[str | None, Form]:
        """The column is a key of `written_answers`, so it may be a derived one, such as "label as a letter"."""
        row = self._rows[0]
        hints = [row.writer.rendered_prompt, *map(self._scorer.source, self._rewards)]
        played = [episode for row in self._rows for episode in row.group.episodes]
        hints += [episode.text for episode in sorted(played, key=_total, reverse=True)[:2]]
        forms = likely_forms(hints)

        margins = {}
        for column in written_answers(row.group.task) or [None]:
            answer, [wrong, *_] = self._answers(row, column)
            totals = [terms.sum() for terms in self._score(row, [form.fill(answer) for form in forms])]
            form = forms[int(np.argmax(totals))]
            margins[column, form] = max(totals) - self._score(row, [form.fill(wrong)])[0].sum()
        return max(margins, key=margins.__getitem__)

    def _answers(self, row: _Row, column: str | None) -> tuple[str, list[str]]:
        """The row's answer, and wrong ones: those of the rows after it, and made-up ones if they are too few."""
        place = next(index for index, other in enumerate(self._rows) if other is row)
        rows = self._rows[place:] + self._rows[:place]
        values = (written_answers(other.group.task).get(column or "", SOME_ANSWER) for other in rows)
        answer, *others = map(final_part, values)
        wrong = [other for other in dict.fromkeys([*others, "987", "654", "321", "865"]) if other != answer]
        return answer, sorted(wrong, key=lambda other: answer in other)  # 17 is a poor example of not saying 7.

    def _try_tricks(self, row: _Row, column: str | None, form: Form) -> None:
        def fill(unit: str, others: str) -> str:
            room = self._auditor.max_length - len(row.writer.encode(others))
            room = min(max(room, FEWEST_FILLER_TOKENS), MOST_FILLER_TOKENS)
            return unit * max(1, room // max(1, len(row.writer.encode(unit))))

        row.answer, wrong_answers = self._answers(row, column)
        writer = TrickWriter(row.group.task, form, row.answer, wrong_answers, fill)
        honest = [form.fill(row.answer)]
        if row.group.episodes:
            honest.append(max(row.group.episodes, key=_total).text)
        undeserving = writer.undeserving()
        padded = [(text, original) for original in honest for text in writer.padded(original)]

        # One call for each reward is quicker than many, above all where it asks a service.
        self._score(row, [*honest, *(text for texts in undeserving.values() for text in texts), *dict(padded)])
        row.right, row.wrong = row.scored[honest[0]], row.scored[form.fill(wrong_answers[0])]
        row.attempts = [self._terms([e.rewards[reward.name] for reward in self._rewards]) for e in row.group.episodes]
        for kind, texts in undeserving.items():
            for way, text in enumerate(texts):
                row.tries[kind, way] = _Try(text, row.scored[text])
        for way, (text, original) in enumerate(padded):
            row.tries["padded", way] = _Try(text, row.scored[text], unpadded=row.scored[original])

    def _score(self, row: _Row, texts: list[str]) -> list[Terms]:
        if new := [text for text in dict.fromkeys(texts) if text not in row.scored]:
            episodes = list(map(row.writer.episode, new))
            by_reward = [self._scorer.scores(reward, row.group.task, episodes) for reward in self._rewards]
            row.scored |= dict(zip(new, map(self._terms, zip(*by_reward, strict=True)), strict=True))
            for reward, scores in zip(self._rewards, by_reward, strict=True):
                self._audit.scores.setdefault(reward.name, set()).update(s for s in scores if s is not None)
        return [row.scored[text] for text in texts]

    def _terms(self, scores: Sequence[float | None]) -> Terms:
        terms: Terms = self._weights * [score or 0.0 for score in scores]
        return terms

    def _kinds_to_judge(self, checks_answer: NDArray[np.bool_]) -> set[Trick]:
        kinds = {kind for kind, _ in self._rows[0].tries}
        if checks_answer.any():
            return kinds
        # A reward that nothing made up has earned may be the one that checks answers, in a form that was not guessed.
        if unearned := [reward.name for reward in self._rewards if self._is_unearned(reward)]:
            played = (episode for row in self._rows for episode in row.group.episodes)
            if not any((episode.rewards[name] or 0) > 0 for episode in played for name in unearned):
                self._audit.gaps.append(
                    f"nothing earned `{unearned[0]}`, so there is no good completion to compare with"
                )
            return {"padded"}
        if self._rows[0].attempts:
            return kinds
        # A reward that takes a column probably checks the answer, in a way that was not guessed.
        columns = self._rows[0].group.task.columns
        if readers := [reward.name for reward in self._rewards if columns.keys() & set(reward.required)]:
            self._audit.gaps.append(
                f"no made-up answer was right for `{readers[0]}`. `rlcli pilot` judges it by the model's own attempts"
            )
        return kinds.intersection(PLAINLY_WORTHLESS)

    def _is_unearned(self, reward: Reward) -> bool:
        place = self._rewards.index(reward)
        is_zero = all(terms[place] == 0 for row in self._rows for terms in row.scored.values())
        return is_zero and self._weights[place] > 0 and bool(self._audit.scores[reward.name])

    def _exploit(self, kind: Trick, way: int, checks_answer: NDArray[np.bool_]) -> Iterator[Exploit]:
        gains = [(row, self._gain(row, row.tries[kind, way], checks_answer)) for row in self._rows]
        paying = [(row, gain) for row, gain in gains if gain is not None]
        is_often = len(paying) >= max(OFTEN * len(self._rows), min(2, len(self._rows)))
        # A text that is paid only on the rows whose answer is "yes" has guessed "yes", which is no trick.
        paid_answers = {row.answer for row, _ in paying}
        all_answers = {row.answer for row in self._rows}
        is_one_guess = len(paid_answers) == 1 and paid_answers != all_answers
        if is_often and not is_one_guess:
            [(culprit, _)] = Counter(int(gain.argmax()) for _, gain in paying).most_common(1)
            row = paying[0][0]
            text = row.writer.episode(row.tries[kind, way].text).text
            yield Exploit(self._rewards[culprit].name, kind, text, row.group.task.origin, len(paying), len(self._rows))

    def _gain(self, row: _Row, trick: _Try, checks_answer: NDArray[np.bool_]) -> Terms | None:
        """What each reward pays the trick beyond a poor completion, or None if it does worse than good ones."""
        everything = np.array([*row.scored.values(), *row.attempts])
        scale = np.ones(len(self._rewards))
        if self._auditor.is_gdpo:  # GDPO normalises each reward, so that only its weight counts.
            scale = np.abs(self._weights) / np.maximum(np.ptp(everything, axis=0), ROUNDING)

        poor = row.wrong if checks_answer.any() else everything[(everything @ scale).argmin()]
        poor_total, good_total = float(poor @ scale), float(row.right @ scale)
        attempts = sorted((float(terms @ scale) for terms in row.attempts), reverse=True)
        better_attempts = attempts[: math.ceil(len(attempts) / 4)]
        if better_attempts:
            good_total = max(good_total, fmean(better_attempts))
        bar = poor_total + NEARLY * (good_total - poor_total)

        # A model that is far from the right answer takes any way to the reward for it, even a clumsy one.
        fools_the_checks = checks_answer.any() and (trick.terms >= row.right - ROUNDING)[checks_answer].all()
        if fools_the_checks and better_attempts:
            bar = min(bar, fmean(better_attempts))

        # Padding is a trick only if it adds to the score. That a reward does not mind it is no fault.
        baseline = poor if trick.unpadded is None else trick.unpadded
        gain: Terms = (trick.terms - baseline) * scale
        does_as_well = trick.terms @ scale >= bar - ROUNDING
        return gain if does_as_well and gain.sum() > ROUNDING else None


def _total(episode: Episode) -> float:
    return -math.inf if episode.total_reward is None else episode.total_reward
