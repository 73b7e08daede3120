"""When the universal draft is chosen, fetched, hinted at and refused."""

import json
import logging
from types import SimpleNamespace

import pytest
import yaml
from mock_hub import hub, private_hub_cache  # noqa: F401 (fixtures)
from other_tokenizers import write_other
from typer.testing import CliRunner

from localspec import IncompatibleError, Runner
from localspec.cli.app import build_app
from localspec.config.build import from_keywords
from localspec.drafters.vocabulary_file import TokenTable
from localspec.gguf_header import read_header
from localspec.session.fetching import fetched
from localspec.session.plan import Plan


@pytest.fixture
def registry(hub, tiny, tmp_path, localspec_home):  # noqa: F811
    """The universal draft and the key "big" are tiny models on the mock hub."""
    hub.add("acme/small", {"small-Q4_0.gguf": tiny(quant="q4_0", n_layer=1)})
    hub.add("acme/big", {"big-Q8_0.gguf": write_other(tmp_path / "big.gguf", "wide", quant="q8_0")})
    models = {
        "smollm2_135m": {"quant": "q4_0", "size_gb": 1e-6, "gguf": {"repo": "acme/small"}},
        "big": {"quant": "q8_0", "size_gb": 2.0, "gguf": {"repo": "acme/big"}},
    }
    localspec_home.mkdir()
    (localspec_home / "models.yaml").write_text(yaml.safe_dump({"models": models}))
    return hub


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setattr("localspec.cli.terminal.set_up", lambda: None)
    monkeypatch.setattr(logging.getLogger("localspec"), "handlers", [])

    def run(*words):
        done = CliRunner().invoke(build_app(), list(map(str, words)))
        assert done.exit_code == 0, done.output
        return done

    return run


def drafts_with(target, **config):
    source = fetched(Plan.of(from_keywords(target, {"method": "auto", **config}))).source
    return source and source.method


def test_a_users_file_gets_one_hint_and_no_download_until_they_pull(
    registry, command, tiny, tmp_path, caplog
):
    own = tmp_path / "big.gguf"
    assert drafts_with(own, model="none") is None and not caplog.text
    assert drafts_with(own) is None and drafts_with(own) is None and not registry.requests
    assert caplog.text.count("`localspec pull smollm2_135m`") == 1
    command("pull", "smollm2_135m")
    assert drafts_with(own) == "universal"
    assert drafts_with(tiny()) == "draft_model"  # it has the draft's tokenizer
    assert drafts_with(own, model="none") is drafts_with(own, method="ngram") is None


def test_a_small_target_gets_no_draft_and_no_hint(tiny, caplog):
    assert drafts_with(tiny()) is None and not caplog.text


def test_pulling_a_key_fetches_the_draft_and_prints_one_path(registry, command):
    assert command("pull", "big").stdout.splitlines()[-1].endswith("big-Q8_0.gguf")
    assert registry.transfers("small-Q4_0.gguf")
    checked = json.loads(command("check", "big", "--json").stdout)
    assert checked["draft"] == "smollm2_135m" and "universal" in checked["reason"]
    assert json.loads(command("show", "big", "--threads", 1, "--json").stdout)["drafters"][-1] == "universal"


def test_a_draft_that_cannot_be_pulled_is_only_a_notice(registry, command):
    registry.statuses["acme/small"] = 404
    assert "its draft model is not" in command("pull", "big").stderr
    assert drafts_with("big") is None


def test_a_first_run_of_a_key_and_the_method_by_name_fetch_it(registry, command, tiny):
    assert drafts_with("big") == "universal"
    command("rm", "smollm2_135m")
    assert drafts_with(tiny(), method="universal") == "universal"


def test_the_measuring_commands_take_it(registry, command, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "Hello"}\n')
    command("pull", "big")
    shared = "-m", "big", "--threads", 1, "--max-tokens", 6
    verified = json.loads(
        command("verify", "Hello", *shared, "--method", "universal", "--no-adaptive", "--json").stdout
    )
    assert verified["identical"] and verified["prompts"][0]["drafted"]
    shared += "--prompts", prompts
    rows = json.loads(
        command("bench", *shared, "--modes", "plain,universal", "--repeats", 1, "--json").stdout
    )["rows"]
    assert {row["mode"] for row in rows} == {"plain", "universal"}
    swept = json.loads(command("sweep", *shared, "--lengths", 2, "--repeats", 1, "--json").stdout)["rows"]
    assert swept[-1]["draft"] == "smollm2_135m" and swept[-1]["accept_rate"] is not None


def test_trim_counts_generated_replies_in_the_drafts_tokens(registry, command, tiny, tmp_path, monkeypatch):
    prompts, output = tmp_path / "prompts.jsonl", tmp_path / "kept.json"
    prompts.write_text('{"prompt": "Hello"}\n')
    reply = SimpleNamespace(token_ids=[5], reasoning="", text=" the")
    monkeypatch.setattr("localspec.trim.replies.generate_replies", lambda *_: [[reply]])
    command("trim", "-m", "big", "--prompts", prompts, "-o", output, "--min-coverage", 1)
    header = read_header(tiny())
    names = header.metadata["tokenizer.ggml.tokens"].read()
    assert "Ġthe".encode() in [names[token] for token in TokenTable(header).read(output)]


@pytest.mark.parametrize("config", [{}, {"method": "draft_model"}, {"method": "auto"}])
def test_another_tokenizer_is_refused_with_a_pointer_to_universal(tiny, config):
    with pytest.raises(IncompatibleError, match=r"token 383.*--method universal"):
        Runner(tiny(), speculative_config={"model": str(tiny(tokenizer_variant="tokens")), **config})


def test_universal_still_refuses_a_draft_that_cannot_roll_back(tiny):
    with pytest.raises(IncompatibleError, match=r"draft.*recurrent"):
        drafts_with(tiny(), method="universal", model=str(tiny("mamba")))
