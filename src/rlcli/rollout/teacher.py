"""On-policy distillation: a teacher scores the tokens that the policy has sampled.

The learner adds the teacher's log-prob of each token, less the policy's own, to that token's advantage. In expectation
this lowers KL(policy, teacher) at every place that the policy reaches.
"""

import time
from dataclasses import dataclass, replace
from itertools import islice

from rlcli.data.cells import cell_text
from rlcli.data.renderer import Renderer
from rlcli.types import Batch, Continuation, Group, Message, ModelInput, ScoresTokens, Task


@dataclass(frozen=True)
class Teacher:
    model: ScoresTokens
    renderer: Renderer
    context_field: str | None
    temperature: float

    def score(self, batch: Batch) -> None:
        """Set each episode's `teacher_logprobs`."""
        started = time.perf_counter()
        continuations = [continuation for group in batch.groups for continuation in self._as_read(group)]
        scores = iter(self.model.logprobs(continuations, self.temperature))
        for episode in batch.episodes:
            episode.teacher_logprobs = list(islice(scores, len(episode.sequences)))
        batch.metrics["time/teacher"] = time.perf_counter() - started

    def _as_read(self, group: Group) -> list[Continuation]:
        """The group's sequences, with the teacher's prompt in place of the policy's."""
        continuations = []
        rendered: dict[str, ModelInput] = {}
        for episode in group.episodes:
            for sequence in episode.sequences:
                context = sequence.prompt
                if self.context_field:
                    theirs = self._prompt_with_context(replace(group.task, prompt=group.prompt_of(episode)), rendered)
                    context = _swapped(context, episode.turns[0].context, theirs)
                continuations.append(Continuation(context, sequence.ids))
        return continuations

    def _prompt_with_context(self, task: Task, rendered: dict[str, ModelInput]) -> ModelInput:
        """The episodes of a group nearly always share their prompt, so `rendered` keeps it."""
        assert self.context_field
        if (key := repr(task.prompt)) not in rendered:
            rendered[key] = self.renderer.render(with_context(task, self.context_field))
        return rendered[key]


def _swapped(context: ModelInput, ours: ModelInput, theirs: ModelInput) -> ModelInput:
    """A context that has rewritten even the prompt stays as it is."""
    if context.ids[: len(ours.ids)] != ours.ids:
        return context
    return theirs.followed_by(context.ids[len(ours.ids) :])


def with_context(task: Task, column: str) -> Task:
    """The column's text and a blank line go before a text prompt, or before the user's last message."""
    if not (context := cell_text(task.columns[column])):
        return task
    if isinstance(task.prompt, str):
        return replace(task, prompt=f"{context}\n\n{task.prompt}")
    messages = list(task.prompt)
    place = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=0)
    messages[place] = _after(f"{context}\n\n", messages[place])
    return replace(task, prompt=messages)


def _after(text: str, message: Message) -> Message:
    content = message.get("content") or ""
    if isinstance(content, list):
        return message | {"content": [{"type": "text", "text": text}, *content]}
    return message | {"content": text + content}
