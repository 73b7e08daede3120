"""Has the target write the replies to count."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from localspec.config.settings import RunnerSettings
from localspec.decode.result import Result
from localspec.errors import PromptError
from localspec.models.long_jobs import Progress
from localspec.runner import Runner
from localspec.session.plan import Plan


def generate_replies(
    settings: RunnerSettings, conversations: Sequence[Sequence[str]], progress: Progress | None = None
) -> Iterator[list[Result]]:
    """For each conversation in order, the replies to the user's turns. `n_parallel` of them share passes."""

    def converse(number: int, turns: Sequence[str]) -> list[Result]:
        messages, results = [], []
        for turn in turns:
            messages.append({"role": "user", "content": turn})
            try:
                results.append(runner.generate(turn) if settings.request.raw else runner.chat(messages))
            except PromptError as error:
                raise PromptError(f"Prompt {number}: {error}") from None
            messages.append({"role": "assistant", "content": results[-1].text})
        return results

    pool = ThreadPoolExecutor(settings.n_parallel)
    try:
        with closing(
            Runner.from_plan(Plan.of(settings), progress)
        ) as runner:  # closing cancels what is running
            yield from pool.map(converse, range(1, len(conversations) + 1), conversations)
    finally:
        pool.shutdown(cancel_futures=True)
