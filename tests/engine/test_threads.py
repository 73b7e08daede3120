"""Our threads: how their count is chosen, and how they behave inside someone else's process."""

import ctypes
import os
import platform
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing

import psutil
import pytest

from localspec.engine.knobs import Knobs
from localspec.engine.llama.model import LlamaModel
from localspec.engine.llama.thread_count import Threads

IDLE = {1: 1.7, 2: 1.0}
BUSY = {1: 1.7, 2: 2.4}
HYPERTHREADS_HELP = {count: 4 / count if count <= 4 else 1 - (count - 4) / 12 for count in range(1, 9)}
EFFICIENCY_CORES_HURT = {count: 4 / count if count <= 4 else 1 + (count - 4) / 10 for count in range(1, 9)}


def simulate(threads, costs, seconds, one_row=0.03):
    """The time spent at each count, and the speed as a share of the best possible."""
    rng, spent, least = random.Random(1), Counter(), 0.0
    while spent.total() < seconds:
        rows = rng.choice([1, 1, 2, 3, 4, 6])
        count, work = threads.choose((rows, 0)), one_row * (1 + rows / 5) * rng.uniform(0.95, 1.05)
        threads.observe((rows, 0), work * costs[count])
        spent[count] += work * costs[count]
        least += work * min(costs.values())
    return spent, least / spent.total()


@pytest.mark.parametrize("one_row", [0.004, 0.03, 0.1])
def test_the_count_follows_a_neighbour_that_comes_and_goes(one_row):
    threads = Threads(2, 2)
    for costs, best in [(IDLE, 2), (BUSY, 1), (IDLE, 2)]:
        simulate(threads, costs, 4 + 100 * one_row, one_row)
        assert threads.count == best
        assert simulate(threads, costs, 60, one_row)[1] > (0.99 if costs is IDLE else 0.97)


@pytest.mark.parametrize(
    ("first", "costs", "best"), [(4, HYPERTHREADS_HELP, 8), (8, EFFICIENCY_CORES_HURT, 4)]
)
def test_the_count_settles_where_passes_are_cheapest(first, costs, best):
    threads = Threads(first, 8)
    simulate(threads, costs, 60)
    assert costs[threads.count] < 1.13 * costs[best] < costs[first]


def test_a_count_that_was_asked_for_stays(tiny):
    assert set(simulate(Threads(2), BUSY, 30)[0]) == {2}
    with closing(LlamaModel(tiny(), Knobs(n_threads=3))) as model:
        assert set(simulate(model.passes.threads, {3: 1.0}, 30)[0]) == {3}


def test_a_prompt_is_never_read_on_trial():
    threads = Threads(2, 2)
    for _ in range(50):
        assert threads.choose((128, 0)) == 2
        threads.observe((128, 0), 1.5)


def test_an_idle_model_uses_no_cpu(tiny):
    with closing(LlamaModel(tiny(), Knobs(n_threads=4))) as model:
        model.score(list(range(64)), 1)
        time.sleep(0.2)
        before = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - before < 0.05


@pytest.mark.skipif(sys.platform != "linux", reason="it reads libgomp's own report")
@pytest.mark.slow
def test_openmp_never_starts(tiny):
    """So a host's other libraries find it as they left it. With the kernels off, it does start."""
    code = f"import localspec; localspec.Runner({str(tiny())!r}, n_threads=2).generate('Hello', max_tokens=3)"
    for kernels in ("", "off"):
        variables = os.environ | {"OMP_DISPLAY_AFFINITY": "true", "LOCALSPEC_KERNELS": kernels}
        done = subprocess.run(
            [sys.executable, "-c", code], env=variables, capture_output=True, text=True, check=True
        )
        assert ("affinity" in done.stdout + done.stderr) == (kernels == "off")


def test_a_user_set_count_starts_that_many_threads(tiny):
    before = psutil.Process().num_threads()
    with closing(LlamaModel(tiny(), Knobs(n_threads=before + 3))):
        assert psutil.Process().num_threads() >= before + 3


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="it uses x86's number")
def test_a_hosts_rounding_mode_changes_no_bit_and_is_kept(tiny):
    maths, upwards = ctypes.CDLL("libm.so.6"), 0x800
    with closing(LlamaModel(tiny(), Knobs(n_threads=2))) as model:
        expected = model.score([5, 6, 7], 1).tobytes()
        model.rollback(0)
        model.score([5, 6, 7], 1)  # llama.cpp reuses this graph, with the constants that it worked out for it
        model.rollback(0)
        maths.fesetround(upwards)
        try:
            found, mode = model.score([5, 6, 7], 1).tobytes(), maths.fegetround()
        finally:
            maths.fesetround(0)
    assert (found, mode) == (expected, upwards)
