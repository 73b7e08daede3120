"""Decodes text as editors and shells save it."""

import codecs

_MARKS = (  # UTF-32 first: its little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
    (codecs.BOM_UTF8, "utf-8"),
)


def decode_text(data: bytes) -> str:
    """`data` as UTF-8, UTF-16 or UTF-32, with or without a byte order mark, or else as Windows-1252."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace").lstrip("\ufeff")
    if wide := _wide_encoding(data[:4096]):
        return data.decode(wide, "replace")
    try:
        return data.decode()
    except UnicodeDecodeError:
        damaged = data.decode(errors="replace")
    # Other encodings almost never form a valid UTF-8 sequence, so one of those means damaged UTF-8.
    if any(character > "\x7f" and character != "\ufffd" for character in damaged):
        return damaged
    return data.decode("cp1252", "replace")


def _wide_encoding(start: bytes) -> str | None:
    """Spaces, digits and Latin letters leave zero bytes in a pattern that tells the encoding."""
    if len(start) >= 4 and len(start) % 4 == 0:
        if not any(start[2::4] + start[3::4]) and any(start[0::4]):
            return "utf-32-le"
        if not any(start[0::4] + start[1::4]) and any(start[3::4]):
            return "utf-32-be"
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if len(start) % 2 or max(even, odd) * 20 < len(start) or min(even, odd) * 10 >= max(even, odd):
        return None
    return "utf-16-le" if odd > even else "utf-16-be"
