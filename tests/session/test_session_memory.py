"""The plan's estimate of memory, and what is done when it does not fit."""

import psutil
import pytest

from localspec import ConfigError, Runner
from localspec.config.build import from_keywords
from localspec.config.settings import ModelSettings, SpeculativeSettings
from localspec.engine import machine
from localspec.engine.native import lib
from localspec.models.ref import resolve
from localspec.session import plan as planning
from localspec.session.plan import Plan

TOKEN = 2 * 2 * 128 * 2  # a tiny model's cache: layers, K and V, their width, F16


@pytest.fixture
def free(monkeypatch):
    return lambda size: monkeypatch.setattr(planning, "free_bytes", lambda: size)


def planned(path, room=None, default_slots=1, **knobs):
    settings = from_keywords(path, {"method": "none"}, knobs, n_parallel=default_slots)
    return Plan(settings.model_copy(update={"agent_memory": room})).fetch()


def test_the_estimate_counts_weights_and_every_slot(tiny):
    memory = planned(tiny(), n_parallel=3, context_length=1000).memory
    assert memory.caches == 3 * 1000 * TOKEN
    assert 0 < tiny().stat().st_size - memory.weights < 20_000  # the header
    with Runner(tiny(), n_parallel=3, context_length=1000) as runner:
        assert runner.describe()["memory"]["total_bytes"] == memory.total


def test_weights_that_do_not_fit_stay_mapped(tiny, free, caplog):
    def paths(size):
        free(size)
        with Runner(path, speculative_config={"model": path}, n_threads=1) as runner:
            assert runner.generate("Hello", max_tokens=3).exact
            return {
                runner.describe()[role]["kernels"]["tensor_types"]["Q8_0"] for role in ("target", "draft")
            }

    path = tiny(quant="q8_0")
    needed = Plan(from_keywords(path, {"model": path})).fetch().memory_bytes
    assert paths(needed) == {"repacked tiles"} and not caplog.messages
    assert "repacked tiles" not in paths(needed - 1) and "stay in their file" in caplog.text


def test_a_recommended_draft_goes_before_speed_does(tiny, free, monkeypatch):
    recommended = ModelSettings(ref=resolve(str(tiny(seed=1))))
    monkeypatch.setattr(SpeculativeSettings, "draft_for", lambda *_: recommended)
    plan = Plan(from_keywords(tiny(), {"method": "auto"})).fetch()
    assert plan.source
    free(plan.memory_bytes - 1)
    plan.fit()
    assert (plan.source, plan.repack) == (None, True)


def test_a_refusal_names_the_setting_to_lower(tiny, free):
    memory = planned(tiny(), n_parallel=2).memory
    free(memory.total - 1)
    with pytest.raises(ConfigError, match="use_mlock"):
        Runner(tiny(), n_parallel=2, use_mlock=True)
    free(memory.total - memory.weights - 1)
    with pytest.raises(ConfigError, match=r"Lower context_length \(2048\) or n_parallel \(2\)"):
        Runner(tiny(), n_parallel=2)
    Runner(tiny()).close()


def test_a_server_chooses_a_context_for_agents(tiny, free):
    path = tiny(context=131072)

    def shape(size, room=2**40, **knobs):
        free(int(size / 0.9) + 10)
        plan = planned(path, room, 4, **knobs)
        plan.fit()
        assert plan.repack
        return plan.settings.target.knobs.context_length, plan.settings.n_parallel

    def size(context, slots):
        return planned(path, context_length=context, n_parallel=slots).memory_bytes

    assert shape(2**40) == (65536, 4)
    assert shape(size(65536, 4)) == (32768, 4)
    assert shape(size(32768, 2)) == shape(2**40, room=size(32768, 2)) == (32768, 2)
    assert shape(size(12288, 1)) == (12288, 1)
    assert shape(size(8192, 4), n_parallel=4) == (8192, 4)
    assert shape(2**40, context_length=1000) == (1000, 4)
    path = tiny(context=2048)
    assert shape(2**40) == (2048, 4)


def test_a_cache_costs_memory_only_as_it_fills(tiny, monkeypatch):
    """Resident pages are counted right after llama.cpp makes the cache, before any pass."""
    grown, make = [], lib.llama_init_from_model

    def measured(*arguments):
        before = psutil.Process().memory_info().rss
        context = make(*arguments)
        grown.append(psutil.Process().memory_info().rss - before)
        return context

    def digest(context):
        with Runner(tiny(), context_length=context, n_threads=1) as runner:
            return runner.generate("Hello", max_tokens=5, temperature=0).logits_digest

    monkeypatch.setattr(lib, "llama_init_from_model", measured)
    assert digest(256) == digest(2**18)
    assert grown[-1] < 2**18 * TOKEN / 4


@pytest.mark.parametrize(
    ("own", "folder", "files"),
    [
        ("0::/a/b", "a", ("memory.max", "memory.current", "")),
        ("4:memory:/a/b\n0::/", "memory/a", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_")),
        ("0::/elsewhere", "", ("memory.max", "memory.current", "")),
    ],
)
def test_free_memory_is_within_a_containers_limit(tmp_path, monkeypatch, own, folder, files):
    (limit, usage, prefix), cgroup = files, tmp_path / folder
    cgroup.mkdir(parents=True, exist_ok=True)
    (tmp_path / "own").write_text(own)
    (cgroup / limit).write_text("9000\n")
    (cgroup / usage).write_text("5000\n")
    (cgroup / "memory.stat").write_text(f"anon 1\n{prefix}inactive_file 700\n{prefix}active_file 300\n")
    folders = machine._cgroups(tmp_path, tmp_path / "own")
    monkeypatch.setattr(machine, "_cgroups", lambda: folders)
    assert (machine.memory_bytes(), machine.free_bytes()) == (9000, 5000)
