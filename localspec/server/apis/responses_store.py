"""The responses that `previous_response_id` and item references can name."""

import json
import threading
from collections import OrderedDict

from localspec.config.validation import brief
from localspec.server.api_errors import ApiError
from localspec.server.body import Json, encode

MAX_RESPONSES = 1000
MAX_BYTES = 64 * 2**20


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An item's id names its response, so items need no table of their own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


class ResponseStore:
    """Responses in memory, the least recently used of which go. Threads may share it.

    Each is JSON text with its whole conversation, so its size is known and it outlives those before it.
    """

    def __init__(self) -> None:
        self._kept: OrderedDict[str, tuple[str, str]] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def put(self, response: Json, conversation: list[Json]) -> None:
        entry = encode(response), encode(conversation)
        with self._lock:
            self._kept[response["id"]] = entry
            self._bytes += sum(map(len, entry))
            while len(self._kept) > MAX_RESPONSES or self._bytes > MAX_BYTES:
                self._bytes -= sum(map(len, self._kept.popitem(last=False)[1]))

    def response(self, identity: str) -> str:
        """As JSON text."""
        return self._entry(identity, _missing(404, "response", identity, None))[0]

    def conversation(self, identity: str) -> list[Json]:
        """The chat messages up to the end of a response, without its instructions."""
        missing = _missing(400, "previous_response", identity, "previous_response_id")
        return list(json.loads(self._entry(identity, missing)[1]))

    def item(self, identity: str, param: str) -> Json:
        missing = _missing(404, "item", identity, param)
        response, _ = self._entry("resp_" + identity.partition("_")[2].partition("_")[0], missing)
        for item in json.loads(response)["output"]:
            if item["id"] == identity:
                return dict(item)
        raise missing

    def delete(self, identity: str) -> None:
        with self._lock:
            if identity not in self._kept:
                raise _missing(404, "response", identity, None)
            self._bytes -= sum(map(len, self._kept.pop(identity)))

    def _entry(self, identity: str, missing: ApiError) -> tuple[str, str]:
        with self._lock:
            if identity not in self._kept:
                raise missing
            self._kept.move_to_end(identity)
            return self._kept[identity]


def _missing(status: int, what: str, identity: str, param: str | None) -> ApiError:
    message = (
        f"The {what.replace('_', ' ')} {brief(identity)} was not found. Only recent responses are kept, "
        "until the server stops. Send the whole conversation as input."
    )
    return ApiError(status, message, param=param, code=f"{what}_not_found")
