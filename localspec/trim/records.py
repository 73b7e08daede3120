"""The records in a JSON file of any length, gathered from ijson's events."""

import re
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import Any, TextIO

from localspec.errors import InputError

VALUE_LIMIT = 8 << 20  # characters, of a value that cannot be read in parts
_BLOCK = 1 << 16
# ijson drops the text that it has read only when a piece ends outside a string, as between two objects.
_BETWEEN = re.compile(r'(?<=\})(?=\s*,\s*\{\s*")')
# Python's json writes these for missing numbers. A quote after a letter cannot be inside a string.
_NOT_A_NUMBER = re.compile(r'(?<=\w":)\s*(NaN|-?Infinity)\b')
_MAX_ARRAYS = 8  # around a record
_MAX_DEPTH = 500  # inside one


def records(file: TextIO, name: str, list_keys: Container[str]) -> Iterator[tuple[int, Any]]:
    """Each value with its first line. Arrays give their items.

    A huge record comes in parts, each with some of the items of its member that is among `list_keys`.
    """
    import ijson

    backend = ijson.get_backend("python")  # the C one crashes on an integer of thousands of digits
    events = ijson.sendable_list()
    parser = backend.basic_parse_coro(events, multiple_values=True, use_float=True)
    arrays: list[int] = []  # the first lines of the arrays around the record
    builder, key, line, first, depth, begun = ijson.ObjectBuilder(), "", 1, 1, 0, False
    in_value = in_part = 0  # characters read since the last item, and since the last yield

    def error(problem: str) -> InputError:
        start = first if depth else arrays[-1] if arrays else line
        # A line that is cut short shows only on the next one, so both are named.
        where = "" if start == line else f" on line {line}"
        return InputError(f"{name}, line {start}: {problem.replace('<where>', where)}.")

    try:
        while True:
            text, failure = file.readline(_BLOCK), ""
            begun = begun or bool(text.strip("\ufeff \t\n"))
            in_value, in_part = in_value + len(text), in_part + len(text)
            try:
                for piece in filter(None, _BETWEEN.split(text.lstrip("\ufeff"))):  # joined files keep marks
                    parser.send(_NOT_A_NUMBER.sub("null", piece).encode())
                if begun and not text:
                    parser.close()
            except (ijson.JSONError, ValueError) as cause:
                reason = re.sub(r"( at)?:? (line \d+ column .*|\d+)$", "", str(cause))  # its own count
                failure = f"not valid JSON ({reason[:60]}<where>)"
            for event, value in events:
                if not depth and event == "start_array":
                    arrays.append(line)
                elif not depth and event == "end_array":
                    arrays.pop()
                else:
                    if not depth:
                        builder, first = ijson.ObjectBuilder(), line
                    builder.event(event, value)
                    depth += event.startswith("start_") - event.startswith("end_")
                    if not depth:
                        yield first, builder.value
                        in_value = in_part = 0
                    elif depth == 1 and event == "map_key":
                        key = value
                    elif depth == 2 and event == "end_map" and key.strip().lower() in list_keys:
                        in_value = 0
                        if in_part > VALUE_LIMIT and isinstance(builder.value[key], list):
                            yield first, {key: builder.value[key][:]}
                            builder.value[key].clear()
                            in_part = 0
                if depth > _MAX_DEPTH or len(arrays) > _MAX_ARRAYS:
                    raise error("the JSON is nested too deeply")
            events.clear()
            if failure or in_value > VALUE_LIMIT:
                raise error(failure or f"a value is over the limit of {VALUE_LIMIT >> 20} MB")
            if not text:
                return
            line += text.endswith("\n")
    finally:
        with suppress(ijson.JSONError, ValueError):  # left early, it complains of the missing end
            parser.close()
