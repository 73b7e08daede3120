"""JSON in and out. What comes in is measured before it is parsed."""

import json
import math
import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from localspec.encoding import well_formed
from localspec.server.api_errors import ApiError
from localspec.text.messages import map_strings

Json = dict[str, Any]

MAX_DEPTH = 64
MAX_VALUES = 100_000
_STEPS = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1, ord(","): 0}
_OTHER_BYTES = bytes(byte for byte in range(256) if byte not in _STEPS)


def encode(value: object) -> str:
    """JSON in pure ASCII: some clients break lines at U+2028, and an error may quote a lone surrogate."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


class Encoded(str):
    """JSON text that `respond` writes as it is."""


def _in_parts(value: object) -> str:
    """As `encode`, which holds Python's lock to its end, but an object at a time."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{encode(key)}:{_in_parts(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[" + ",".join(map(encode, value)) + "]"
    return value if isinstance(value, Encoded) else encode(value)


def respond(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(_in_parts(value), status, headers, "application/json")


def refuse(error: ApiError, path: str) -> Response:
    """The error in the shape of the API that `path` belongs to."""
    shapes = {"/v1/messages": error.anthropic_body, "/api/": error.ollama_body}
    shaped = next((shape for start, shape in shapes.items() if path.startswith(start)), error.body)
    return respond(shaped(), error.status, error.headers)


async def read_body(request: Request, limit: int) -> bytes:
    too_large = f"The body is over the limit of {limit} bytes. Send less, or raise --max-body-bytes."
    if int(request.headers.get("content-length", 0)) > limit:
        raise ApiError(413, too_large, code="request_too_large")
    data = bytearray()
    async for part in request.stream():
        data += part
        if len(data) > limit:
            raise ApiError(413, too_large, code="request_too_large")
    return bytes(data)


def parse(data: bytes) -> Json:
    _check_structure(data)
    try:
        value = json.loads(data.decode("utf-8-sig"), parse_constant=_not_json, parse_float=_finite)
    except UnicodeDecodeError:
        raise _invalid("is not UTF-8") from None
    except json.JSONDecodeError as error:
        raise _invalid(f"is not valid JSON: {error}") from None
    except ValueError:
        raise _invalid("has a number with too many digits") from None
    if not isinstance(value, dict):
        raise _invalid("must be a JSON object")
    return map_strings(value, well_formed) if re.search(rb"\\u[dD]", data) else value


def _check_structure(data: bytes) -> None:
    """No parser bounds the count of values. ijson could count them, but is quadratic in a string's length."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_VALUES:  # a value and its key
        raise _invalid(f"has more than {MAX_VALUES} values")
    marks = b"".join(unescaped.split(b'"')[::2]).translate(None, _OTHER_BYTES)
    if max(accumulate(map(_STEPS.__getitem__, marks[: 2 * MAX_VALUES])), default=0) > MAX_DEPTH:
        raise _invalid(f"is nested more than {MAX_DEPTH} levels deep")
    if len(marks) > 2 * MAX_VALUES or len(marks.translate(None, b"]}")) > MAX_VALUES:
        raise _invalid(f"has more than {MAX_VALUES} values")


def _finite(digits: str) -> float:
    if math.isinf(number := float(digits)):
        raise _invalid("has a number that is too large")
    return number


def _not_json(word: str) -> None:
    raise _invalid(f"is not valid JSON: {word} is not a number")


def _invalid(problem: str) -> ApiError:
    return ApiError(400, f"The body {problem}.", code="invalid_json")
