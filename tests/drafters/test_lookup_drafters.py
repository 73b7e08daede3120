"""The ngram and suffix drafters, against a search that tries every position."""

import random
from collections import Counter

import pytest

from localspec.config.options import RequestOptions
from localspec.config.settings import SuffixSettings
from localspec.drafters.index import MAX_SAMPLE, ContextIndex, TextsIndex, match_confidence
from localspec.drafters.ngram import Ngram
from localspec.drafters.suffix import Replies, Suffix
from localspec.sampling.sampler import Sampler

ALPHABET = [0, 1, 255, 256, 257, 65536, 151935]
GREEDY = Sampler(RequestOptions(temperature=0), [])


def naive_longest(texts, context, width):
    """The longest match's length, and (text, position, token) for each of its occurrences."""
    for length in range(min(width, len(context)), 0, -1):
        found = [
            (number, at, text[at])
            for number, text in enumerate(texts)
            for at in range(length, len(text))
            if text[at - length : at] == context[-length:]
        ]
        if found:
            return length, found
    return 0, []


def rounds(rng, drafter):
    """Yields the tokens and a pending draft as a random request grows."""
    tokens = rng.choices(ALPHABET, k=rng.choice([1, 5, 30]))
    drafter.begin(tokens)
    for _ in range(15):
        start = rng.randrange(len(tokens))
        tokens += rng.choice([rng.choices(ALPHABET, k=2), tokens[start : start + 7]])
        yield tokens, rng.choices(ALPHABET, k=rng.randrange(3))


def draft(drafter, tokens, limit=200):
    drafter.begin(tokens)
    pending = []
    while len(pending) < limit and (guess := drafter.guess(tokens, pending, GREEDY)):
        pending.append(guess.token)
    return pending


@pytest.mark.parametrize("seed", range(30))
def test_ngram_copies_from_the_latest_longest_match(seed):
    rng = random.Random(seed)
    shortest = rng.randint(1, 3)
    longest = shortest + rng.randrange(5)
    drafter = Ngram(shortest, longest)
    for tokens, pending in rounds(rng, drafter):
        length, found = naive_longest([tokens], tokens + pending, longest)
        guess = drafter.guess(tokens, pending, GREEDY)
        if length < shortest:
            assert guess is None
        elif len(found) <= MAX_SAMPLE:
            after = [token for *_, token in found]
            assert guess[:2] == (after[-1], match_confidence(length, after.count(after[-1]), len(after)))
        else:
            assert guess.token in {token for *_, token in found}


@pytest.mark.parametrize("seed", range(30))
def test_suffix_takes_the_commonest_token_after_the_longest_match(seed):
    rng = random.Random(seed)
    kept = rng.randrange(3)
    drafter, replies = Suffix(SuffixSettings(max_cached_requests=kept)), []
    for _ in range(4):
        for tokens, pending in rounds(rng, drafter):
            length, found = naive_longest([*replies, tokens], tokens + pending, 32)
            guess, votes = drafter.guess(tokens, pending, GREEDY), Counter(token for *_, token in found)
            if not found:
                assert guess is None
            elif len(found) <= MAX_SAMPLE:
                assert votes[guess.token] == max(votes.values())
                assert guess.confidence == match_confidence(length, votes[guess.token], len(found))
            else:
                assert guess.token in votes
        drafter.begin(tokens[:5])
        drafter.finish(tokens)
        replies = [*replies, tokens[5:]][-kept:] if kept else []
        assert drafter.replies.all() == replies


@pytest.mark.parametrize("seed", range(10))
def test_an_index_of_texts_finds_what_a_plain_search_does(seed):
    rng, index, texts = random.Random(seed), TextsIndex(4), []
    for _ in range(12):
        fresh = [rng.choices([0, 1, 70_000], k=rng.randint(2, 20)) for _ in range(rng.randrange(4))]
        index.update(dropped := rng.randint(0, len(texts) // 2), fresh)
        texts = texts[dropped:] + fresh
        assert (index.texts(), len(index)) == (texts, sum(map(len, texts)))
        query = rng.choices([0, 1, 70_000], k=5)
        length, found = naive_longest(texts, query, 4)
        longest, occurrences = index.longest(index.query(query, [])) or (0, [])
        assert longest == length
        if len(found) <= MAX_SAMPLE:
            assert [token for _, token in sorted(occurrences)] == [token for *_, token in found]


def test_a_window_wider_than_the_index_is_compared_whole():
    text = [*range(100), 500, *range(20, 100)]
    assert draft(Ngram(80, 1000), text, 1) == [500]
    assert draft(Ngram(81, 1000), text, 1) == []


def test_the_latest_of_many_equal_matches_is_in_the_sample():
    index = ContextIndex(4)
    index.follow([7] * 1000)
    match = index.longest(index.query([7] * 1000, []))
    assert (match.length, len(match.occurrences), max(match.occurrences)) == (4, MAX_SAMPLE, (999, 7))


@pytest.mark.parametrize(
    ("limits", "length"),
    [
        ({}, 200),
        ({"max_spec_factor": 1.0}, 4),
        ({"max_spec_factor": 2.6}, 10),
        ({"max_spec_factor": 0.0}, 0),
        ({"max_tree_depth": 6}, 5),
        ({"max_tree_depth": 1}, 0),
        ({"max_tree_depth": 6, "max_spec_factor": 1.0}, 3),
        ({"max_tree_depth": 100}, 99),
    ],
)
def test_suffix_limits_its_draft(limits, length):
    assert draft(Suffix(SuffixSettings(**limits)), [*range(300), *range(4)]) == list(range(4, 4 + length))


@pytest.mark.parametrize(("least", "expected"), [(0.8, []), (0.7, [2]), (0.5, [2, 3])])
def test_suffix_multiplies_frequencies_along_the_draft(least, expected):
    drafter = Suffix(SuffixSettings(min_token_prob=least))
    drafter.replies.remember([[1, 2, 3], [1, 2, 3], [1, 2, 4], [1, 5]])
    assert draft(drafter, [1]) == expected


def test_suffix_forgets_the_oldest_replies_beyond_its_tokens():
    drafter = Suffix(SuffixSettings(), Replies(SuffixSettings(), max_tokens=6))
    for reply in ([1, 2, 3], [4, 5, 6], [7, 8]):
        drafter.replies.remember([reply])
    assert (draft(drafter, [1]), draft(drafter, [4])) == ([], [5, 6])
    drafter.replies.remember([list(range(10, 20))])
    assert drafter.replies.all() == [list(range(14, 20))]


def test_confidence_grows_with_length_count_and_agreement():
    ordered = [(1, 1, 4), (1, 1, 1), (2, 1, 1), (2, 3, 3), (32, 3, 3)]
    values = [match_confidence(*case) for case in ordered]
    assert 0 < values[0] < values[1] < values[2] < values[3] < values[4] < 1
