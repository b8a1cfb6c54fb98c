"""Hands whatever requests are waiting to one worker thread, as a batch."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from morec_jax.errors import MorecError


class OverloadError(MorecError):
    """Too many requests are waiting."""


class Batcher[Job, Result]:
    """A lone request waits for no other. `work` gives each job a result or an exception."""

    def __init__(
        self,
        work: Callable[[list[Job]], Sequence[Result | Exception]],
        batch_size: int,
        most_waiting: int,
    ) -> None:
        self._work, self._batch_size, self._most_waiting = work, batch_size, most_waiting
        self._waiting: list[tuple[Job, asyncio.Future[Result | Exception]]] = []
        self._thread = ThreadPoolExecutor(1)
        self._draining: asyncio.Task[None] | None = None

    async def submit(self, job: Job) -> Result:
        if len(self._waiting) >= self._most_waiting:
            raise OverloadError("The server is overloaded. Try again shortly.")
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append((job, answer))
        if self._draining is None or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        if isinstance(result := await answer, Exception):
            raise result
        return result

    async def _drain(self) -> None:
        while batch := self._waiting[: self._batch_size]:
            del self._waiting[: len(batch)]
            try:
                work = self._thread.submit(self._work, [job for job, _ in batch])
                results = await asyncio.wrap_future(work)
            except Exception as error:
                results = [error] * len(batch)
            for (_, answer), result in zip(batch, results, strict=True):
                if not answer.cancelled():
                    answer.set_result(result)
