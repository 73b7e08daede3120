import random

from localspec.drafters.seen_table import SeenTable


def test_one_set_keeps_the_latest_contexts():
    rng, table, expected = random.Random(0), SeenTable(8, 3), {}
    contexts = [(a, b)[:length] for a in (0, 1, 200_000) for b in (-1, 0, 5) for length in (1, 2)]
    for _ in range(500):
        context, visits = rng.choice(contexts), rng.randint(1, 6)
        ranked = [(rng.randrange(300_000), rng.randrange(64) / 64) for _ in range(rng.randint(1, 3))]
        table.put(context, visits, ranked)
        expected.pop(context, None)
        expected = dict([*expected.items(), (context, (visits, ranked))][-8:])
        assert [table.get(each) for each in contexts] == [expected.get(each) for each in contexts]


def test_contexts_spread_over_the_sets():
    table, contexts = SeenTable(5000, 1), [(a, b) for a in range(50) for b in range(50)]
    for context in contexts:
        table.put(context, 1, [(sum(context), 1.0)])
    assert sum(table.get(context) == (1, [(sum(context), 1.0)]) for context in contexts) > 0.97 * len(
        contexts
    )
