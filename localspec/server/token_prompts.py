"""Prompts that need the model's vocabulary: token ids, and fill-in-the-middle."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from localspec.config.validation import brief
from localspec.server.api_errors import bad
from localspec.session.session import Session
from localspec.text.prompt import Messages, Tokenized

if TYPE_CHECKING:
    from localspec.engine import Vocabulary

Deferred = Callable[[Session], Tokenized | Messages]


def token_ids(value: object, param: str) -> list[int]:
    if not isinstance(value, list) or not all(type(token) is int for token in value):
        raise bad(param, f"must be a list of token ids, not {brief(value)}.")
    return value


def from_ids(tokens: list[int], param: str, session: Session) -> Tokenized:
    """Exactly these tokens, with no BOS added."""
    vocabulary = session.target.vocabulary
    for token in tokens:
        if not 0 <= token < vocabulary.size:
            raise bad(param, f"has the token {brief(token)}; this model's are 0 to {vocabulary.size - 1}.")
    return _tokenized(b"".join(spelled(vocabulary, tokens)).decode(errors="replace"), tokens)


def stop_texts(tokens: list[int], session: Session) -> list[str]:
    """Stop strings for control tokens. Any other token's text could also come from other tokens."""
    vocabulary = session.target.vocabulary
    texts = {token: text for text, token in vocabulary.control_ids.items()}
    if (other := next((token for token in tokens if token not in texts), None)) is not None:
        raise bad("stop_token_ids", f"takes control tokens, and {brief(other)} is none. Use stop for text.")
    return [texts[token] for token in dict.fromkeys(tokens)]


def spelled(vocabulary: "Vocabulary", tokens: list[int]) -> list[bytes]:
    """The bytes of each token, with control tokens written out."""
    control = {token: text.encode() for text, token in vocabulary.control_ids.items()}
    return [control.get(token) or vocabulary.piece(token) for token in tokens]


def split(vocabulary: "Vocabulary", text: str, control: bool = False) -> list[int]:
    """The tokens of `text`, without the BOS that a prompt gets."""
    if control and vocabulary.bos_text and text.startswith(vocabulary.bos_text):  # the text's own stays
        return vocabulary.encode([(text, control)])
    return vocabulary.encode([(text, control)])[len(vocabulary.encode([])) :]


def fill_in(
    prefix: str,
    suffix: str,
    param: str,
    session: Session,
    files: Sequence[tuple[str, str]] = (),
    room: int | None = None,
) -> Tokenized:
    """The prompt for the text between `prefix` and `suffix`.

    Other `files`, each a name and a text, come first: as many of the last as leave `room` for the reply.
    """

    vocabulary, context = session.target.vocabulary, session.target.context_length
    first, second, middle, repository, file_mark = vocabulary.fill_in_tokens()
    if first is None or second is None or middle is None:
        problem = "needs a model with fill-in-the-middle tokens, such as Qwen2.5-Coder. This one has none."
        raise bad(param, problem, "unsupported_parameter")

    def titled(mark: int | None, title: str) -> list[int]:
        return [] if mark is None else [mark, *split(vocabulary, title + "\n")]

    own = [first, *split(vocabulary, prefix), second, *split(vocabulary, suffix), middle]
    start, lead, tail = vocabulary.encode([]), titled(repository, "project"), titled(file_mark, "current")
    spare = context - min(room or context, context // 4) - sum(map(len, (start, lead, tail, own)))
    others: list[list[int]] = []
    for name, text in reversed(files):
        tokens = titled(file_mark, name) + split(vocabulary, text if file_mark is not None else text + "\n\n")
        if (spare := spare - len(tokens)) < 0:
            break
        others.append(tokens)
    before = [*lead, *(token for file in reversed(others) for token in file), *tail] if others else []
    return _tokenized(prefix, start + before + own)


def _tokenized(text: str, tokens: list[int]) -> Tokenized:
    prompt = Tokenized(text)
    prompt.tokens = tokens
    return prompt
