"""The built-in `judge` reward: another model scores completions through an OpenAI-compatible endpoint."""

import asyncio
import os
import random
import string
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from rlcli.data.cells import cell_text
from rlcli.rewards.builtin import Completion, Scores
from rlcli.rewards.verdicts import DEFAULT_RUBRIC, REMINDER, Transcript, Verdict, instructions, question, read_verdicts
from rlcli.system.errors import UserError, did_you_mean, first_line

if TYPE_CHECKING:
    from openai import AsyncOpenAI

ASKS_PER_HEARING = 3
ID_LETTERS = 8
ADVICE_BY_STATUS = {401: "Check `api_key`.", 403: "Check `api_key`.", 404: "Check `model` and `base_url`."}


def judge(
    model: str,
    base_url: str,
    api_key: str | None = None,
    rubric: str = DEFAULT_RUBRIC,
    mode: str = "rubric",
    column: str | None = None,
    concurrency: int = 16,
    retries: int = 3,
    timeout: float = 120,
    request: dict[str, Any] | None = None,
    headers: dict[str, str] | None = None,
    log_as: str = "judge",
) -> Callable[..., Awaitable[Scores]]:
    """A model's score from 0 to 1, for each completion alone, or with `mode: rank` against the rest of its group."""
    import openai  # noqa: F401 (It is slow to import, which should not count against the first call's timeout.)

    if mode not in ("rubric", "rank"):
        raise UserError(f"the judge has no `mode: {mode}`. Use `rubric` or `rank`.")
    if not isinstance(rubric, str) or not rubric.strip():
        raise UserError("`rubric` must be text that tells the judge what a good completion is.")
    if not str(base_url).startswith(("http://", "https://")):
        raise UserError("`base_url` must start with http:// or https://, as in `http://localhost:8000/v1`.")
    if concurrency < 1 or retries < 0 or timeout <= 0:
        raise UserError("`concurrency` must be at least 1, `retries` at least 0, and `timeout` above 0.")
    if reserved := sorted({"model", "messages", "stream"}.intersection(request or {})):
        raise UserError(f"`request` may not set `{reserved[0]}`, which the judge sets itself. Remove it.")
    key = str(api_key or "").strip().removeprefix("Bearer ")
    system = instructions(rubric, compares=mode == "rank")
    endpoint = _Endpoint(model, base_url, key, headers or {}, request or {}, system, concurrency, retries, timeout)

    async def reward(
        prompts: list[Completion],
        completions: list[Completion],
        group_id: Sequence[Any] | None = None,
        log_metric: Callable[[str, float], None] | None = None,
        log_extra: Callable[[str, list[Any]], None] | None = None,
        **columns: Any,
    ) -> Scores:
        references = _references(column, columns, len(completions))
        transcripts = [Transcript.of(*row) for row in zip(prompts, completions, references, strict=True)]
        if mode == "rubric":
            group_id = range(len(completions))
        elif group_id is None:
            raise UserError("`mode: rank` needs the argument `group_id`, to know which completions to compare.")

        hearings = _hearings(transcripts, group_id)
        await endpoint.hear_all(list(dict.fromkeys(hearings)))
        verdicts = [hearing.verdict_on(transcript) for hearing, transcript in zip(hearings, transcripts, strict=True)]

        reasons = []
        for hearing, verdict in zip(hearings, verdicts, strict=True):
            reasons.append(verdict.reason if verdict else hearing.why_unscored())
            if log_metric:
                log_metric(f"{log_as}/unreadable_ratio", float(verdict is None and hearing.reply is not None))
                log_metric(f"{log_as}/failed_ratio", float(hearing.reply is None))
        if log_extra:
            log_extra(f"{log_as}_reason", reasons)
        return [verdict.score if verdict else None for verdict in verdicts]

    return reward


def _references(column: str | None, columns: dict[str, Any], count: int) -> list[str]:
    if column is None:
        return [""] * count
    if column not in columns:
        raise UserError(
            f"the data has no column `{column}`.{did_you_mean(column, columns)} "
            "Set `column` to that of the reference answers, or leave it out."
        )
    return list(map(cell_text, columns[column]))


@dataclass(eq=False)
class _Hearing:
    """The transcripts that go to the judge in one request, and what came of it."""

    ids: dict[Transcript, str]  # In the order in which the judge reads them.
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    reply: str | None = None  # None if no request got through.
    failure: str = ""

    def verdict_on(self, transcript: Transcript) -> Verdict | None:
        return self.verdicts.get(self.ids[transcript])

    def why_unscored(self) -> str:
        if self.reply is None:
            return f"The request failed: {self.failure}"
        return f"The reply was unreadable: {self.reply}"


def _hearings(transcripts: list[Transcript], group_ids: Sequence[Any]) -> list[_Hearing]:
    """Each transcript's hearing. A judge favours some positions, so the order within one is random."""
    seed = random.getrandbits(64)  # The global generator is seeded for each call of a reward.
    groups: dict[Any, list[Transcript]] = {}
    for group, transcript in zip(group_ids, transcripts, strict=True):
        groups.setdefault(group, []).append(transcript)
    hearings = {}
    for group, members in groups.items():
        chance = random.Random(f"{seed} {members}")  # Which other groups are in the call depends on timing.
        distinct = list(dict.fromkeys(members))
        chance.shuffle(distinct)
        ids = {transcript: "".join(chance.choices(string.ascii_lowercase, k=ID_LETTERS)) for transcript in distinct}
        hearings[group] = _Hearing(ids)
    return [hearings[group] for group in group_ids]


class _RequestFailed(Exception):
    """One request got no reply, which costs only its own completions their scores."""


@dataclass(frozen=True, repr=False)
class _Endpoint:
    """It raises ConnectionError and never UserError, so that `rewards.on_error` decides what a failure means."""

    model: str
    base_url: str
    api_key: str
    headers: dict[str, str]
    request: dict[str, Any]
    instructions: str
    concurrency: int
    retries: int
    timeout: float

    async def hear_all(self, hearings: list[_Hearing]) -> None:
        slots = asyncio.Semaphore(self.concurrency)
        # A client belongs to one event loop, and nothing tells a reward when to close it, so each call has its own.
        async with self._client() as client:
            tasks = [asyncio.create_task(self._hear(client, slots, hearing)) for hearing in hearings]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
        if hearings and all(hearing.reply is None for hearing in hearings):
            raise ConnectionError(f"Every request to {self._name} failed: {hearings[0].failure}.")

    @property
    def _name(self) -> str:
        return f"the judge `{self.model}` at {self.base_url}"

    def _client(self) -> "AsyncOpenAI":
        """The library would fill gaps with the environment's credentials for OpenAI, and send them to any address."""
        import openai

        key = self.api_key or "none"
        ambient = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
        given = {"Authorization": f"Bearer {key}"} | {name.title(): value for name, value in self.headers.items()}
        unwanted = [name for name in [*ambient, "OpenAI-Organization", "OpenAI-Project"] if name.title() not in given]
        headers: dict[str, Any] = dict.fromkeys(unwanted, openai.Omit()) | given
        return openai.AsyncOpenAI(
            base_url=self.base_url, api_key=key, default_headers=headers, max_retries=self.retries, timeout=self.timeout
        )

    async def _hear(self, client: "AsyncOpenAI", slots: asyncio.Semaphore, hearing: _Hearing) -> None:
        transcripts = {name: transcript for transcript, name in hearing.ids.items()}
        text = question(transcripts)
        for ask in range(ASKS_PER_HEARING):
            try:
                async with slots:
                    # The reminder also keeps a judge at temperature 0 from repeating itself.
                    reply = await self._reply(client, f"{text}\n{REMINDER}" if ask else text)
            except _RequestFailed as failure:
                hearing.failure = str(failure)
                return
            # Scores from different replies are not on one scale, so the fullest reply counts, and they are not merged.
            verdicts = read_verdicts(reply, transcripts)
            if len(verdicts) >= len(hearing.verdicts):
                hearing.reply, hearing.verdicts = reply, verdicts
            if len(verdicts) == len(transcripts):
                return

    async def _reply(self, client: "AsyncOpenAI", text: str) -> str:
        import openai

        try:
            response = await client.chat.completions.create(
                model=self.model,
                messages=[{"role": "system", "content": self.instructions}, {"role": "user", "content": text}],
                extra_body=self.request,
            )
        except openai.APIStatusError as error:
            if advice := ADVICE_BY_STATUS.get(error.status_code):
                raise ConnectionError(f"A request to {self._name} was refused: {first_line(error)}. {advice}") from None
            raise _RequestFailed(first_line(error)) from None
        except (openai.APIError, ValueError) as error:  # A body that is not JSON gives a ValueError.
            raise _RequestFailed(first_line(error)) from None
        try:
            return str(response.choices[0].message.content or "")
        except (AttributeError, LookupError, TypeError):  # The library does not check what a server sends.
            raise _RequestFailed("the server's answer is not a chat completion") from None
