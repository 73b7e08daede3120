"""Turns the bytes that editors and shells write into text."""

import codecs

_UNICODE = ["utf-8", *(f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be"))]
_CODE_PAGES = [f"cp{number}" for number in (866, 874, 932, 949, *range(1250, 1257))] + [
    "gb18030",
    "big5hkscs",
]
_WESTERN, _LEAD = "Windows-1252", 2  # it counts double: a few Western letters pass for any code page

ERRORS = "localspec-stray"  # the name of `_as_western` among the codecs' error handlers


def _as_western(error: UnicodeError) -> tuple[str, int]:
    """A stray byte was most likely pasted from Windows-1252. Several are a character that was cut."""
    assert isinstance(error, UnicodeDecodeError)
    stray = error.object[error.start : error.end]
    return stray.decode(_WESTERN, "replace") if len(stray) == 1 else "\ufffd", error.end


codecs.register_error(ERRORS, _as_western)


def encoding_of(data: bytes) -> str:
    """The encoding of a text or of its start, to be read with `ERRORS`."""
    text, wide = data.decode("utf-8", "replace"), b"\0" in data or data[:2] in (b"\xff\xfe", b"\xfe\xff")
    damaged = text.count("\ufffd") - data.count("\ufffd".encode())
    # chardet gives up on UTF-8 at the first stray byte, and ftfy and detwingle mend only some such texts.
    if not wide and len(text) - len(text.encode("ascii", "ignore")) >= 2 * damaged:
        return "utf-8"

    import chardet  # slow to import

    if wide:
        return chardet.detect(data, include_encodings=_UNICODE, no_match_encoding=None)["encoding"] or "utf-8"
    lines = b"\n".join(line for line in data.splitlines() if not line.isascii())
    ranked = chardet.detect_all(lines, ignore_threshold=True, include_encodings=_CODE_PAGES)
    best = max(ranked, key=lambda each: each["confidence"] * (_LEAD if each["encoding"] == _WESTERN else 1))
    return best["encoding"] or _WESTERN


def decode_text(data: bytes) -> str:
    """The text, without its byte order mark."""
    return data.decode(encoding_of(data), ERRORS).lstrip("\ufeff")


def well_formed(text: str) -> str:
    """`text` with U+FFFD for each half of a surrogate pair, as in an emoji that JavaScript has cut."""
    return (
        text if text.isascii() else text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
    )
