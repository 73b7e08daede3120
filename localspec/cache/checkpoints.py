"""Which states of a hybrid or recurrent model are saved, so that it can go back to them."""

from localspec.engine.protocol import Bytes, Loaded

MOST_STATES, MOST_BYTES = 16, 512 << 20  # but the newest state is kept whatever its size


def room_for(state_bytes: int) -> int:
    """How many states of this size are kept."""
    return max(1, min(MOST_STATES, MOST_BYTES // max(state_bytes, 1)))


def checkpoint(model: Loaded, pinned: int = 0) -> Bytes | None:
    """Save the present state, if there is one, and return it. That of `pinned` tokens gives way last.

    Gaps may grow with the distance from the end, since most prompts part from the cache near there.
    """
    state, end = model.state, len(model.tokens)
    if not (state and state.size and end):
        return None
    if end not in state.saved:
        while len(state.saved) >= room_for(state.size):
            places = [0, *sorted(state.saved), end]
            losses = [
                (at == pinned, (after - before) / (end - before), at)
                for before, at, after in zip(places, places[1:], places[2:], strict=False)
            ]
            del state.saved[min(losses)[2]]
        if (data := state.read()) is not None:
            state.saved[end] = data
    return state.saved.get(end)
