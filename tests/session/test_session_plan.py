"""Every command and runner works from one plan, and asks the gate once."""

import asyncio
import json
import logging
import sys
import threading
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from localspec import Runner
from localspec.cli.app import build_app
from localspec.config.build import from_keywords
from localspec.drafters.ngram import Ngram
from localspec.engine.kernels.binding import Hook
from localspec.engine.llama.model import LlamaModel
from localspec.errors import IncompatibleError, ModelFileError
from localspec.server.catalog import ServerSettings
from localspec.server.pool import Pool
from localspec.session import fetching
from localspec.session import plan as planning
from localspec.session.fetching import fetched
from localspec.session.fitting import estimate
from localspec.session.plan import Plan


@pytest.fixture
def verdicts(monkeypatch):
    """The answers that the real gate has given."""
    given, judge = [], planning.judge
    monkeypatch.setattr(planning, "judge", lambda *asked: given.append(judge(*asked)) or given[-1])
    return given


@pytest.fixture
def command(monkeypatch):
    monkeypatch.setattr("localspec.cli.terminal.set_up", lambda: None)
    monkeypatch.setattr(logging.getLogger("localspec"), "handlers", [])
    return lambda *words: CliRunner().invoke(build_app(), [*map(str, words), "--json"])


def pooled(settings):
    """What a server's pool of two such models loads, and the memory that it counts for one."""

    async def use():
        pool = Pool(dict.fromkeys("ab", settings), ServerSettings())
        try:
            return (await pool.load(pool.models[0])).describe(), pool.models[0].size
        finally:
            await pool.close()

    return asyncio.run(use())


def test_check_show_the_pool_and_the_runner_agree_and_each_asks_the_gate_once(tiny, command, verdicts):
    target, draft = tiny(), tiny(seed=1)
    config = {"method": "auto", "model": str(draft)}
    settings = from_keywords(target, config, {"n_threads": 1})
    checked = json.loads(command("check", target, "-d", draft).stdout)
    assert len(verdicts) == 1
    shown = json.loads(command("show", target, "-d", draft, "--threads", 1).stdout)
    assert len(verdicts) == 2
    served, size = pooled(settings)
    assert len(verdicts) == 3
    with Runner(target, speculative_config=config, n_threads=1) as runner:
        assert len(verdicts) == 4
        assert shown == json.loads(json.dumps(served)) and served == runner.describe()
    assert {(verdict.ok, verdict.reason) for verdict in verdicts} == {(True, checked["reason"])}
    assert (checked["target"], checked["draft"]) == (shown["target"]["name"], shown["draft"]["name"])
    plan = fetched(Plan.of(settings))
    assert (shown["drafters"], size) == (list(plan.methods), estimate(plan, 0).total)


def test_all_refuse_a_pair_for_the_same_reason(tiny, command):
    target, draft = tiny(), tiny("mamba")
    config = {"method": "auto", "model": str(draft)}
    reason = json.loads(command("check", target, "-d", draft).stdout)["reason"].rstrip(".")
    assert "mamba" in reason and reason in command("show", target, "-d", draft).stderr
    for start in (
        lambda: Runner(target, speculative_config=config),
        lambda: pooled(from_keywords(target, config)),
    ):
        with pytest.raises(IncompatibleError) as refusal:
            start()
        assert reason in str(refusal.value)


def test_only_a_draft_that_will_be_loaded_counts_as_memory(tiny):
    def size(**config):
        return estimate(fetched(Plan.of(from_keywords(tiny(), {"method": "auto", **config}))), 0).total

    assert size(model=str(tiny(seed=1))) == 2 * size()
    assert size(model=str(tiny("mamba")), on_incompatible="plain") == size()


def test_recorded_facts_refuse_before_any_download(monkeypatch, verdicts):
    monkeypatch.setattr(fetching, "fetch", lambda *_: pytest.fail("a download began"))
    with pytest.raises(IncompatibleError, match="hybrid"):
        fetched(Plan.of(from_keywords("qwen3_5_2b", {"method": "ngram"})))
    assert len(verdicts) == 1


def test_a_download_is_judged_again_from_its_file(tiny, monkeypatch, verdicts):
    def download(ref, progress):
        monkeypatch.setattr("localspec.models.hub_cache.find_gguf", lambda *_: tiny("mamba"))
        return tiny("mamba")

    monkeypatch.setattr(fetching, "fetch", download)
    with pytest.raises(IncompatibleError, match="mamba"):
        fetched(Plan.of(from_keywords("smollm2_135m", {"method": "ngram"})))
    assert [verdict.ok for verdict in verdicts] == [True, False]


def test_a_model_free_drafter_is_one_module_and_its_name(tiny, monkeypatch):
    class Echo(Ngram):
        name = "echo"

    module = SimpleNamespace(for_slots=lambda settings, slots, vocabulary: [Echo(1, 2) for _ in range(slots)])
    monkeypatch.setitem(sys.modules, "localspec.drafters.echo", module)
    for user in ("config.settings", "session.speculator"):
        monkeypatch.setattr(f"localspec.{user}.MODEL_FREE", ("echo",))
    config = {"method": "auto", "adaptive": False}
    with Runner(tiny(), speculative_config=config, n_threads=1) as runner:
        assert runner.describe()["drafters"] == ["echo"]
        assert runner.generate("1212121212", max_tokens=32, temperature=0).stats.spec_draft_token_num


def test_two_files_are_read_at_once_but_started_by_one_thread(tiny, monkeypatch):
    both, hooked, load, hook = threading.Barrier(2, timeout=60), [], LlamaModel._load, Hook.__init__
    monkeypatch.setattr(LlamaModel, "_load", lambda model: (both.wait(), load(model)))
    monkeypatch.setattr(
        Hook, "__init__", lambda *a, **k: hooked.append(threading.get_ident()) or hook(*a, **k)
    )
    Runner(tiny(), speculative_config={"model": tiny(seed=1)}).close()
    assert hooked == hooked[:1] * 2


@pytest.mark.parametrize("failing", [0, 1])
def test_if_either_file_cannot_be_read_the_other_is_freed(tiny, monkeypatch, failing):
    paths, read, load = (tiny(), tiny(seed=1)), [], LlamaModel._load

    def reading(model):
        if model.path == paths[failing]:
            raise ModelFileError("Unreadable.")
        load(model)
        read.append(model)

    monkeypatch.setattr(LlamaModel, "_load", reading)
    with pytest.raises(ModelFileError, match="Unreadable"):
        Runner(paths[0], speculative_config={"model": paths[1]})
    assert [model.handle for model in read] == [None]
