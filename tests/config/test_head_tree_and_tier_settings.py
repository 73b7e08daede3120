from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from localspec.config.build import from_file, from_keywords, tiers_of
from localspec.config.head_methods import HEAD_METHODS
from localspec.config.tree import parse_tree
from localspec.errors import ConfigError

TREE = ((0,), (1,), (0, 0))
DRAFT = "smollm2_135m"


def speculative(**config):
    return from_keywords(None, config, {}).speculative


@pytest.fixture
def load(tmp_path):
    def load(text, model=None, n_parallel=1, **overrides):
        (tmp_path / "c.yaml").write_text(text)
        return from_file(tmp_path / "c.yaml", model, overrides, n_parallel=n_parallel)

    return load


@pytest.mark.parametrize("method", HEAD_METHODS)
def test_a_head_method_is_kept_with_its_draft(method):
    found = speculative(method=method, model="owner/head")
    assert (found.method, found.method_given, found.draft.ref.name) == (method, True, "owner/head")
    assert not found.length_given and not found.model_free


def test_what_was_given_is_told_from_the_defaults():
    assert not speculative(model=DRAFT).method_given and not speculative(method="auto").method_given
    assert speculative(n_draft=16).length_given
    for config in ({"method": "deepseek_mtp"}, {"mtp": True}, {"method": "mtp", "model": "none"}):
        found = speculative(**config)
        assert (found.method, found.method_given, found.draft) == ("mtp", True, None)


@pytest.mark.parametrize("tree", ["[(0, 0), (1,), (0,)]", " [[0],[1],[0,0],]\n", [[0], (0, 0), [1]], TREE])
def test_a_tree_is_sorted_and_its_depth_is_the_draft_length(tree, caplog):
    found = speculative(speculative_token_tree=tree, num_speculative_tokens=3)
    assert (found.token_tree, found.num_speculative_tokens, found.length_given) == (TREE, 2, True)
    assert not caplog.messages


@pytest.mark.parametrize("tree", ['"[(0,), (1,), (0, 0)]"', "[(0,), (1,), (0, 0)]", "[[0], [1], [0, 0]]"])
def test_a_tree_in_yaml_quoted_or_not(load, tree):
    text = f"inference:\n speculative:\n  enabled: true\n  speculative_token_tree: {tree}"
    assert load(text).speculative.token_tree == TREE
    assert load(text, speculative_config={"trees": False}).speculative.token_tree is None


@given(st.lists(st.lists(st.integers(0, 63), min_size=1, max_size=6), min_size=1, max_size=10), st.randoms())
def test_any_tree_survives_being_printed_in_any_order(leaves, random):
    nodes = list({tuple(leaf[: end + 1]) for leaf in leaves for end in range(len(leaf))})
    random.shuffle(nodes)
    tree = parse_tree(str(nodes))
    assert set(tree) == set(nodes) and all(len(p) == 1 or p[:-1] in tree[:at] for at, p in enumerate(tree))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(
            ({"speculative_token_tree": tree}, "speculative_token_tree must be a list of paths")
            for tree in (
                "",
                "[]",
                "[()]",
                "[0, 1]",
                "[(-1,)]",
                "[(64,)]",
                "[(0.0,)]",
                [[True]],
                3,
                "[" * 9000,
            )
        ),
        ({"speculative_token_tree": "[(len('a'),)]"}, "must be a list of paths"),
        ({"speculative_token_tree": "[(0,), (1, 0)]"}, r"\(1, 0\) but not its parent, \(1,\)"),
        ({"speculative_token_tree": "[(0,), (0,)]"}, "twice"),
        ({"speculative_token_tree": [(0,)] * 65}, "at most 64 nodes"),
        ({"speculative_token_tree": " " * 10**6}, "too long"),
        ({"speculative_token_tree": TREE, "trees": False}, "trees are turned off"),
        ({"disable_by_batch_size": 1}, "disable_by_batch_size must be at least 2"),
        ({"method": "eagle"}, "is eagle, but no head is given"),
        ({"method": "medusa", "model": "none"}, "is none, but the method is medusa"),
        ({"method": "eagle", "model": "a/b", "draft_vocab": "v.json"}, "cannot be used with a head"),
        ({"draft_vocab": ""}, "draft_vocab must be auto, none or a file"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_settings(config, message):
    with pytest.raises(ConfigError, match=message):
        speculative(**config)


@pytest.mark.parametrize(
    "config",
    [
        {"disable_by_batch_size": 2},
        {"speculative_token_tree": TREE, "n_draft": 8},
        {"method": "ngram", "draft_vocab": "v.json"},
        {"model": "none", "draft_vocab": "v.json"},
        {"method": "none", "trees": False},
    ],
)
def test_a_setting_without_effect_gets_one_notice(config, caplog):
    speculative(**config)
    assert len(caplog.messages) == 1 and "no effect" in caplog.text


def test_draft_vocab_starts_beside_the_file_that_names_it(load, tmp_path):
    text = "inference: {speculative: {enabled: true, draft_vocab: v.json}}"
    assert load(text).speculative.draft_vocab == tmp_path / "v.json"
    flagged = load(text, speculative_config={"draft_vocab": "w.json"})
    assert flagged.speculative.draft_vocab == Path("w.json").absolute()
    assert speculative(draft_vocab="None").draft_vocab == "none"
    assert speculative(draft_vocab=Path("auto")).draft_vocab == Path("auto").absolute()


def test_tiers_and_their_n_parallel(load, tmp_path, caplog):
    text = f"""
models: {{Big-One: {{n_parallel: 2}}, default: small, small: {DRAFT}}}
inference: {{speculative: {{enabled: true, disable_by_batch_size: 2}}}}"""
    assert load(text, "Big-One", n_parallel=4).n_parallel == 2
    assert load(text, n_parallel=4).n_parallel == 4 and not caplog.messages
    assert tiers_of(tmp_path / "c.yaml") == ["small", "Big-One"]
    assert from_file(tmp_path / "c.yaml", "big_one", {"n_parallel": 3}).n_parallel == 3
    with pytest.raises(ConfigError, match=r"models\.lead\.n_parallel must be at most 64"):
        load("models: {lead: {n_parallel: 65}}")


def test_a_tier_switches_mtp_on_or_off(load):
    text = """
models: {lead: gemma4_e4b, on: {speculative.mtp: true}, off: {path: smollm2_360m, speculative: {mtp: false}}}
inference: {speculative: {enabled: true, mtp: %s, draft: mtp_e4b}}"""
    for found in (load(text % "true").speculative, load(text % "false", "on").speculative):
        assert (found.method, found.draft.ref.name) == ("mtp", "mtp_e4b")
    found = load(text % "true", "off").speculative
    assert (found.method, found.draft) == ("auto", None)


def test_a_tiers_grammar_is_a_file_and_each_constraint_replaces_the_one_below(load, tmp_path, caplog):
    (tmp_path / "g.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= "a"\r\n')
    text = """
models: {lead: {grammar: g.gbnf, enable_thinking: false}, other: {grammar: ""}}
generation: {json_schema: '{"maxLength": 3}'}"""
    request = load(text).request
    assert (request.grammar, request.enable_thinking) == ('root ::= "a"\n', False) and not caplog.messages
    assert load(text, regex="a+").request.constraint == "regex"
    assert load(text, "other").request.json_schema == '{"maxLength":3}'
    for tier, message in (
        ("grammar: no.gbnf", "Cannot read .*no.gbnf"),
        ("json_schema: {a: 1}", "a file's path"),
    ):
        with pytest.raises(ConfigError, match=rf"c\.yaml: models\.lead\..*{message}"):
            load(f"models: {{lead: {{{tier}}}}}")
