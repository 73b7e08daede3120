"""Makes the drafters' table of common phrases from a small model's rows."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np
from recording import Recording, row_key

LEAST_COUNT = {0: 1, 1: 2, 2: 3, 3: 4}  # by a context's tokens. It sets the size of the file.
MOST, LEAST_PERCENT = 6, 3  # continuations of a context
SHARPENING = 0.7  # a temperature: a larger model is surer of the usual words


def phrase_table(recordings: Iterable[Recording]) -> str:
    """The file's text. Whole distributions are averaged, which needs far less text than counting does."""
    counts, sums, least = Counter(), defaultdict(Counter), {}
    for recording in recordings:
        pieces = recording.pieces
        for reply in recording.replies:
            met = set()
            for end in range(reply.prompt_length + 1, len(reply.tokens)):
                ids, logits = reply.rows[row_key(reply.tokens[:end])]
                weights = np.exp(np.array(logits) / SHARPENING)
                pairs = zip(ids, (weights / weights.sum()).tolist(), strict=True)
                chances = {pieces[token]: chance for token, chance in pairs if chance > 0.005}
                for length in range(min(3, end - reply.prompt_length) + 1):
                    text = "".join(pieces[token] for token in reply.tokens[end - length : end])
                    if length < 2 or text not in met:  # one reply's subject must not make a phrase common
                        counts[text] += 1
                        sums[text].update(chances)
                        least[text] = LEAST_COUNT[length]
                    met.add(text)
    lines = []
    for text in sorted(filter(str.isascii, counts)):
        best = [(piece, round(100 * total / counts[text])) for piece, total in sums[text].most_common(MOST)]
        kept = [pair for pair in best if pair[0] and pair[0].isascii() and pair[1] >= LEAST_PERCENT]
        if kept and counts[text] >= least[text]:
            entry = [counts[text], *(item for pair in kept for item in pair)]
            lines.append(f"{json.dumps(text)}:{json.dumps(entry, separators=(',', ':'))}")
    return '{"version":1,"phrases":{\n' + ",\n".join(lines) + "\n}}\n"
