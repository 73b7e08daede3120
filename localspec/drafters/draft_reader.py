"""What a draft model has read of a request: all of it, or an excerpt.

An excerpt takes up to three fifths from the start of what is unread, and the rest from its end. The next turn
keeps the same gap, and so reuses the cache.
"""

from localspec.engine.protocol import Logits, Model, common_prefix

_START_SHARE = 0.6  # of an excerpt: the start holds the task, and what a summary opens with
_LEAST_TAIL = 24  # tokens, where the excerpt has room: the template's last lines, and a question


class DraftReader:
    """Keeps a model's cache in step with `tokens`, which only grow, and then `pending`, which may change.

    The cache trails the request and catches up in one pass, so rounds that skip it cost it nothing.
    """

    def __init__(self, model: Model, reuse: bool) -> None:
        self._model, self._reuse = model, reuse
        self._replaced: list[int] = []  # the request's first tokens, up to the end of the last gap
        self._excerpt: list[int] = []  # what the model reads in their place
        self._settled = 0  # cached tokens that are known to be the request's own

    def begin(self, prompt: list[int]) -> None:
        """Keep what is cached of a new prompt. If it continues the last one, it keeps the same gaps."""
        replaced = self._replaced
        if not self._reuse or len(prompt) <= len(replaced) or prompt[: len(replaced)] != replaced:
            self._replaced, self._excerpt = [], []
        self._settled = common_prefix(self._model.tokens, self._from(0, prompt)[:-1]) if self._reuse else 0
        self._model.rollback(self._settled)

    def length(self, tokens: list[int], pending: list[int]) -> int:
        """Without the gaps."""
        return len(tokens) + len(pending) - len(self._replaced) + len(self._excerpt)

    def unread(self, tokens: list[int], pending: list[int]) -> int:
        return self.length(tokens, pending) - self._reusable(tokens, pending, 1)

    def skip(self, tokens: list[int], keep: int) -> None:
        """Leave out the middle of what is unread, so that `keep` tokens of it remain."""
        if self.unread(tokens, []) > keep > 0:
            self._cut(tokens, self._reusable(tokens, [], 1), keep)

    def make_room(self, tokens: list[int]) -> None:
        """Forget enough of the middle to free half of the context."""
        half = self._model.context_length // 2
        if self.length(tokens, []) > half > 1:
            self._cut(tokens, 0, half)

    def score(self, tokens: list[int], pending: list[int], rows: int) -> Logits:
        """The logits after each of the last `rows` tokens, which are read again if need be."""
        return self._model.score(self.rewind(tokens, pending, rows), rows)

    def rewind(self, tokens: list[int], pending: list[int], rows: int) -> list[int]:
        """Roll the model back to what it can keep. Returns what it must score next."""
        self._model.rollback(self._reusable(tokens, pending, max(rows, 1)))
        cached, length = len(self._model.tokens), self.length(tokens, [])
        self._settled = max(length - 1, 0)
        return self._from(cached, tokens) + self._known(pending[max(0, cached - length) :])

    def _cut(self, tokens: list[int], intact: int, keep: int) -> None:
        """After the first `intact` places, keep only the start and the tail, `keep` tokens in all."""
        tail = max(keep - int(keep * _START_SHARE), min(_LEAST_TAIL, keep * 3 // 4))
        read, start = self._from(0, tokens), intact + keep - tail
        unbroken = min(tail, len(tokens) - len(self._replaced))  # the rest of the tail is before a gap
        self._excerpt, self._replaced = read[:start] + read[-tail:-unbroken], tokens[:-unbroken]
        self._settled = min(self._settled, start)

    def _reusable(self, tokens: list[int], pending: list[int], rows: int) -> int:
        settled = min(self._settled, len(self._model.tokens))  # a pass may have failed
        wanted = self._from(settled, tokens) + self._known(pending)
        cached = settled + common_prefix(self._model.tokens[settled:], wanted)
        return min(cached, self.length(tokens, pending) - rows)

    def _from(self, start: int, tokens: list[int]) -> list[int]:
        """What the model reads, from this place in its cache on."""
        after = len(self._replaced) + max(start - len(self._excerpt), 0)
        return self._excerpt[start:] + self._known(tokens[after:])

    def _known(self, tokens: list[int]) -> list[int]:
        """The target's vocabulary may be padded past ours; such a token is read as token 0."""
        size = self._model.n_vocab
        return tokens if max(tokens, default=0) < size else [t if t < size else 0 for t in tokens]
