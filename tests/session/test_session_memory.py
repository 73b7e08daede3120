"""The plan's estimate of memory, and what is done when it does not fit."""

import subprocess
import sys
from functools import partial

import numpy as np
import psutil
import pytest
from tiny import write_model
from tiny_archs import BUILDERS

from localspec import ConfigError, Runner, machine
from localspec.config.build import from_keywords
from localspec.config.settings import ModelSettings, SpeculativeSettings
from localspec.engine.native import lib
from localspec.models.ref import resolve
from localspec.session import loading
from localspec.session.fetching import fetched
from localspec.session.fitting import estimate, fitted
from localspec.session.plan import Plan

TOKEN = 2 * 2 * 128 * 2  # a tiny model's cache: layers, K and V, their width, F16


@pytest.fixture
def free(monkeypatch):
    return lambda size: monkeypatch.setattr(loading, "free_bytes", lambda: size)


def planned(path, room=None, default_slots=1, **knobs):
    settings = from_keywords(path, {"method": "none"}, knobs, n_parallel=default_slots)
    return fetched(Plan.of(settings.model_copy(update={"agent_memory": room})))


def needs(plan):
    return estimate(plan, 0)


def test_the_estimate_counts_weights_and_every_slot(tiny):
    memory = needs(planned(tiny(), n_parallel=3, context_length=1000))
    assert memory.caches == 3 * 1000 * TOKEN
    embeddings = 384 * 256 * 4  # they are only looked up
    assert 0 < tiny().stat().st_size - embeddings - memory.weights < 20_000  # the header
    with Runner(tiny(), n_parallel=3, context_length=1000) as runner:
        assert runner.describe()["memory"]["total_bytes"] == memory.total


@pytest.mark.parametrize("quant", ["q8_0", "q4_k_m", "f16"])
def test_weights_that_do_not_fit_stay_mapped_and_give_the_same_bits(tiny, free, caplog, quant):
    def run(size):
        free(size)
        with Runner(path, speculative_config={"model": path}, n_threads=2, exact=True) as runner:
            result, facts = runner.generate("Hello world " * 9, max_tokens=9, seed=1), runner.describe()
        assert result.portable
        kinds = (facts[role]["kernels"]["tensor_types"] for role in ("target", "draft"))
        return {path for each in kinds for path in each.values()}, result.logits_digest

    path = tiny(quant=quant)
    needed = needs(fetched(Plan.of(from_keywords(path, {"model": path})))).total
    paths, digest = run(needed)
    assert paths == {"repacked tiles"} and not caplog.messages
    assert run(needed - 1) == ({"mapped tiles"}, digest) and "stay in their file" in caplog.text


def test_the_context_is_the_models_own_as_far_as_memory_allows(tiny, monkeypatch):
    def shape(size):
        plan = fitted(fetched(Plan.of(from_keywords(path, {"method": "auto"}))), size)
        assert plan.source and plan.repack
        return plan.settings.target.knobs.context_length, plan.context_source

    def size(context):
        return needs(
            fetched(Plan.of(from_keywords(path, {"method": "auto"}, {"context_length": context})))
        ).total

    path, recommended = tiny(context=131072), ModelSettings(ref=resolve(str(tiny(seed=1))))
    monkeypatch.setattr(SpeculativeSettings, "draft_for", lambda *_: recommended)
    assert shape(2**40) == (131072, "model file")
    assert 16384 < shape(size(32768))[0] < 32768
    assert shape(size(4096)) == (4096, "memory")


def test_memory_does_not_choose_between_two_sets_of_rope_factors(tmp_path, free, monkeypatch):
    def two_ropes(net, build=BUILDERS["phi3"]):
        build(net)
        net.keys["rope.scaling.original_context_length"] = 4096
        for name, last in (("long", 30), ("short", 2)):
            net.tensors[f"rope_factors_{name}.weight"] = np.linspace(1, last, net.head_size // 2, dtype="f4")

    def digest(size, **knobs):
        free(size)
        with Runner(path, n_threads=1, **knobs) as runner:
            return runner.generate("the quick brown fox", max_tokens=4, seed=1).logits_digest

    monkeypatch.setitem(BUILDERS, "phi3", two_ropes)
    path = write_model(tmp_path / "phi.gguf", "phi3", quant="q8_0", context=32768)
    long, least = digest(2**40), needs(planned(path)).total
    assert digest(least) == digest(least - 1) == digest(2**40, n_parallel=3) == long
    assert digest(2**40, context_length=4096) == digest(2**40, context_length=3000, n_parallel=3) != long


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize(("limit", "used"), [("RLIMIT_DATA", "data"), ("RLIMIT_AS", "vms")])
@pytest.mark.slow
def test_a_load_under_a_ulimit_works_or_is_refused(tiny, limit, used):
    program = f"""
import psutil, resource, sys
from localspec import ConfigError, Runner
for room in range(40, 1000, 60):
    resource.setrlimit(resource.{limit}, (psutil.Process().memory_info().{used} + (room << 20), -1))
    try:
        with Runner(sys.argv[1], n_threads=2) as runner:
            print(len(runner.generate("Hello " * 200, max_tokens=2, ignore_eos=True).token_ids))
    except ConfigError as error:
        print("ulimit" in str(error))
"""
    done = subprocess.run(
        [sys.executable, "-c", program, tiny(context=131072)], capture_output=True, text=True
    )
    assert (done.returncode, set(done.stdout.split())) == (0, {"True", "2"}), done.stderr


def test_a_recommended_draft_goes_before_speed_does(tiny, monkeypatch):
    recommended = ModelSettings(ref=resolve(str(tiny(seed=1))))
    monkeypatch.setattr(SpeculativeSettings, "draft_for", lambda *_: recommended)
    plan = fetched(Plan.of(from_keywords(tiny(), {"method": "auto"})))
    assert plan.source
    plan = fitted(plan, needs(plan).total - 1)
    assert (plan.source, plan.repack) == (None, True)


def test_a_refusal_names_the_setting_to_lower(tiny, free):
    memory = needs(planned(tiny(), n_parallel=2))
    free(memory.total - 1)
    with pytest.raises(ConfigError, match="use_mlock"):
        Runner(tiny(), n_parallel=2, use_mlock=True)
    free(memory.total - memory.weights - 1)
    with pytest.raises(ConfigError, match=r"Lower context_length \(2048\) or n_parallel \(2\)"):
        Runner(tiny(), n_parallel=2)
    Runner(tiny()).close()


def test_a_server_chooses_a_context_for_agents(tiny):
    path = tiny(context=131072)

    def shape(size, room=2**40, **knobs):
        plan = fitted(planned(path, room, 4, **knobs), int(size / 0.9) + 10)
        assert plan.repack
        return plan.settings.target.knobs.context_length, plan.settings.n_parallel

    def size(context, slots):
        return needs(planned(path, context_length=context, n_parallel=slots)).total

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
        ("0::/a/b", "a/b", ("memory.high", "memory.current", "")),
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
    monkeypatch.setattr(machine, "_cgroups", partial(machine._cgroups, root=tmp_path, own=tmp_path / "own"))
    assert (machine.memory_bytes(), machine.free_bytes()) == (9000, 5000)


@pytest.mark.parametrize(
    ("own", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}),
        ("3:cpu,cpuacct:/a/b", {"cpu/a/b/cpu.cfs_quota_us": "50000", "cpu/a/b/cpu.cfs_period_us": "100000"}),
    ],
)
def test_cores_are_within_the_quota_of_a_nested_cgroup(tmp_path, monkeypatch, own, files):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(machine, "_cgroups", partial(machine._cgroups, root=tmp_path, own=tmp_path / "own"))
    assert machine.logical_cores() == machine.physical_cores() == 1
