"""Where the tokens of a draft model and of a target with another tokenizer line up, and where they do not."""

from functools import lru_cache
from itertools import accumulate

from localspec.drafters.base import Conversation
from localspec.drafters.spelling import CONTROL, Spelling
from localspec.engine.protocol import Loaded
from localspec.errors import LocalSpecError
from localspec.text.prompt import PromptEncoder

_REMEMBERED = 1 << 15  # answers of each kind
_SAMPLED = 8  # of the target's tokens that extend a piece, the most frequent ones stand for all
_MOST_BRIDGING = 64  # the most frequent ones
_THINKING_OPTIONS = ("enable_thinking", "reasoning_effort", "chat_template_kwargs")
_RANK_OFFSET = 100  # a token's frequency is taken as 1 / (id + this): tokenizers learn frequent ones first


class Bridge:
    """Facts about a pair of tokenizers, worked out when first needed. The drafters of all slots share it."""

    def __init__(self, draft: Loaded, target: Loaded) -> None:
        self.draft, self.target = Spelling(draft), Spelling(target)
        has_template = (draft.vocabulary.chat_template or "").strip()
        self._prompts = PromptEncoder(draft.vocabulary, target.context_length) if has_template else None
        remembered = lru_cache(_REMEMBERED)
        self.first, self.follows = remembered(self._first), remembered(self._follows)
        self.bridging, self.unfinished = remembered(self._bridging), remembered(self._unfinished)
        self.spelt = remembered(self._spelt)

    def chat_prompt(self, conversation: Conversation | None) -> list[int] | None:
        """The draft's own prompt for the messages. None if there are none, or its template refuses them."""
        if not (self._prompts and conversation) or isinstance(conversation.prompt, str):
            return None
        options = conversation.options
        try:
            if not self._prompts.dialect.thinking:
                options = options.model_copy(update=dict.fromkeys(_THINKING_OPTIONS))
            return self._prompts.encode(conversation.prompt, options).tokens
        except LocalSpecError:
            return None

    def to_draft(self, data: bytes) -> list[int]:
        """The draft's tokens for a text that will go on."""
        if data.endswith(b"\n\n"):  # some tokenizers join line breaks only when no word follows
            *tokens, last = self.draft.split(data + b"A") or [0]
            if self.draft.pieces[last] == b"A":
                return tokens
        return self.draft.split(data)

    def word(self, before: int, token: int) -> int | None:
        """The draft's token for the target's, if it is a word that leaves the tokens `before` alone."""
        piece = self.target.pieces[token]
        is_word = piece[:1] == b" " and piece[1:].isalpha() and self.draft.pieces[before][-1:].strip()
        return self.draft.ids.get(piece) if is_word else None

    def _spelt(self, token: int) -> list[int]:
        """A target's token in the draft's tokens."""
        piece = self.target.pieces[token]
        return [self.draft.ids[piece]] if piece in self.draft.ids else self.to_draft(piece)

    def _first(self, data: bytes) -> int | None:
        """The target's token that these bytes start with."""
        if data in self.target.ids:
            return self.target.ids[data]
        return next(iter(self.target.split(data)), None)

    def _follows(self, last: bytes, data: bytes) -> bool:
        """Whether the target would write `data` after its token `last`, and not a longer token instead."""
        ids, joined = self.target.ids, last + data
        if not any(joined[:end] in ids for end in range(len(last) + 1, len(joined) + 1)):
            return True
        token = self.first(joined)
        return token is None or len(self.target.pieces[token]) <= len(last)

    def _bridging(self, end: bytes, last: bytes) -> list[tuple[int, bytes]]:
        """The draft's tokens that start with a text's `end` and reach past it, each with the bytes beyond.

        `last` is the target's token there.
        """
        if not end or end.startswith(CONTROL):
            return []
        longer = self.draft.extending(end)
        if last == end:  # the target would have written these whole
            longer = [piece for piece in longer if piece not in self.target.ids]
        found = sorted((self.draft.ids[piece], piece[len(end) :]) for piece in longer)
        return [pair for pair in found[:_MOST_BRIDGING] if self.follows(last, pair[1])]

    def _unfinished(self, data: bytes) -> float:
        """The chance that the target's token is longer than `data`, where the draft ends a token after it."""
        draft, target = self.draft, self.target
        if not data or data.startswith(CONTROL):
            return 0.0
        longer = sorted(target.ids[piece] for piece in target.extending(data) if piece not in draft.ids)
        weights = [1 / (token + _RANK_OFFSET) for token in longer]
        reached = 0.0  # the weight of those in which the draft, too, would end a token there
        for token, weight in zip(longer[:_SAMPLED], weights, strict=False):
            if len(data) in accumulate(len(draft.pieces[part]) for part in self.spelt(token)):
                reached += weight * sum(weights) / sum(weights[:_SAMPLED])
        own = 1 / (target.ids[data] + _RANK_OFFSET) if data in target.ids else 0.0
        return reached / (reached + own) if reached else 0.0
