"""Turns the bytes of tokens into text that never has to be taken back."""

import codecs
from collections.abc import Iterable

_HIDDEN = "\ud800"  # no decoded text has it


class TextStream:
    """A reply's text, less half a character and anything that may be the start of a stop string.

    The text ends before the stop string that is completed first, the longest if several are completed
    together, so it does not depend on where pieces break. Invalid UTF-8 becomes U+FFFD.
    """

    def __init__(self, stops: Iterable[str] = ()) -> None:
        self.stopped = False
        self.stop_text: str | None = None
        self._stops = [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop]
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = self._shown = ""  # the same text, as stop strings and as readers see it

    def push(self, piece: bytes) -> str:
        """Add a token's bytes and return the text that is now certain."""
        return self._release(piece, final=False)

    def push_control(self, text: str) -> str:
        """Add a control token, whose `text` can be part of a stop string but is never shown."""
        self._held += (before := self._decoder.decode(b"", True)) + text
        self._shown += before + _HIDDEN * len(text)
        return self._release(b"", final=False)

    def flush(self) -> str:
        """Return what is still held, once no more pieces will come."""
        return self._release(b"", final=True)

    def _release(self, piece: bytes, final: bool) -> str:
        if self.stopped:
            return ""
        more = self._decoder.decode(piece, final)
        text, shown = self._held + more, self._shown + more
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stopped, self.stop_text = True, text[start:end]
            return shown[:start].replace(_HIDDEN, "")
        cut = len(text) if final else min((opening(text, stop) for stop in self._stops), default=len(text))
        self._held, self._shown = text[cut:], shown[cut:]
        return shown[:cut].replace(_HIDDEN, "")


def opening(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts; the length of `text` if none does."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
