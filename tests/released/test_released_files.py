"""Files that a release wrote are found where it put them, and used."""

import json
import shutil
from pathlib import Path

import pytest
import released_stored as stored
from released_support import DRAFT, RECORDED, TARGET, command, empty_hub, printed

from localspec import Runner
from localspec.bench.plots import plot_sweep
from localspec.cli import chat_files
from localspec.models.universal_draft import first_hint
from localspec.planner import learned
from localspec.planner.round import Limits
from localspec.planner.search import Planner

INPUTS, STORED = RECORDED / "inputs", RECORDED / "stored"
# Between two letters, a drafter with random weights is sometimes right.
GUESSABLE = {"regex": "[xq]{64}", "temperature": 1.5, "top_p": 1, "seed": 0}


@pytest.fixture(autouse=True)
def home(localspec_home, monkeypatch):
    stored.register(localspec_home)
    with empty_hub() as (address, _):
        monkeypatch.setenv("HF_ENDPOINT", address)
        yield localspec_home


def place(source, destination):
    destination.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(source, destination)


def place_manifest(folder, source):
    manifest = (STORED / "source.json").read_text()
    (folder / "source.json").write_text(manifest.replace('"FOLDER"', json.dumps(str(source))))


def files_in(folder):
    """Changes when a file is added, removed or written again."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}


def described(model):
    with Runner(model, speculative_config={"method": "auto"}) as runner:
        return runner.describe()


def test_a_users_registry(home, tmp_path):
    facts = described("ours")
    assert (facts["target"]["path"], facts["draft"]["path"]) == tuple(
        str(home / name) for name in ("target.gguf", "draft.gguf")
    )
    (tmp_path / "tier.yaml").write_text("models: {lead: {family: tiny, size: large, quant: q8_0}}")
    with Runner.from_config(tmp_path / "tier.yaml") as runner:
        assert runner.describe()["target"]["path"] == str(home / "target.gguf")
    [other] = [model for model in printed("list") if model["name"] == "other"]
    wanted = {"architecture": "llama", "licence": "mit", "quant": "q4_k_m", "present": False}
    assert wanted.items() <= other.items()


@pytest.mark.slow
def test_a_sweep_and_a_tuning(home, tmp_path, caplog):
    # A sweep's name covers every option and the kernels, so the current version chooses it.
    cpu = stored.sweep()["cpu"]
    [file] = (home / "sweeps").glob("*.json")
    place(STORED / "sweep.json", file)
    released = json.loads((STORED / "sweep-printed.json").read_text())["rows"]
    for old, new in zip(released, stored.sweep()["rows"], strict=True):
        assert {key: new[key] for key in old} == pytest.approx(old)
    plot_sweep(released, tmp_path / "sweep.svg")
    assert "little" in (tmp_path / "sweep.svg").read_text("utf-8")

    assert described("mine")["draft"]["name"] == "little"
    file = place(STORED / "tuning.json", stored.tuning_file(home, home / "target.gguf", cpu))
    facts = described("mine")
    assert (facts["tuned"], facts["target"]["settings"]["n_threads"], facts["draft"]) == (str(file), 3, None)
    assert not caplog.messages


def test_a_suffix_cache(tmp_path, caplog):
    # The bias picks whole words of the stored reply. The pattern orders them, and forces none to be drafted.
    words = {"regex": " quick( brown|!)( fox|!)", "logit_bias": dict.fromkeys((354, 358, 359), 100)}

    def recalled(cache):
        with stored.suffix_runner(cache) as runner:
            return [chunk.text for chunk in runner.stream("2", **words) if chunk.drafter == "suffix"]

    assert recalled(tmp_path / "new") == []
    assert recalled(place(STORED / "replies.cache", tmp_path / "old"))[:1] == [" brown"]
    assert not caplog.messages


def test_a_draft_vocabulary(caplog):
    config = {"model": DRAFT, "adaptive": False, "draft_vocab": STORED / "draft.vocab"}
    with Runner(TARGET, n_threads=1, speculative_config=config) as runner:
        runner.generate("Hello world", max_tokens=8, temperature=0)
        facts = runner.describe()["draft"]["vocabulary"]
    assert (facts["fixed"], facts["whole"], facts["trimmed_steps"] > 0) == (17, 384, True)
    assert not caplog.messages


@pytest.mark.parametrize("source", ["acme/tiny", INPUTS / "checkpoint"], ids=["repository", "folder"])
@pytest.mark.slow
def test_a_converted_model(source, home, tmp_path):
    def likeliest(model):
        with Runner(model, n_threads=1) as runner:
            [first] = runner.generate("the quick brown fox", max_tokens=1, top_logprobs=5).logprobs
            return runner.describe()["target"]["path"], [entry.logprob for entry in first.top]

    _, fresh = likeliest(shutil.copytree(INPUTS / "checkpoint", tmp_path / "copy"))
    [file] = (STORED / "converted").rglob("*.gguf")
    if isinstance(source, Path):
        file = place(file, stored.conversion_folder(home, source) / "checkpoint-q8_0.gguf")
        place_manifest(file.parent, source)
    else:
        shutil.copytree(STORED / "converted", home / "converted", dirs_exist_ok=True)
        file = home / file.relative_to(STORED)
    before = files_in(home / "converted")
    assert likeliest(source) == (str(file), pytest.approx(fresh, abs=0.05))
    assert files_in(home / "converted") == before
    [name] = [model["name"] for model in printed("list") if model["path"] == str(file)]
    assert command("rm", name).returncode == 0 and not file.exists()


@pytest.mark.parametrize("method", stored.HEADS)
@pytest.mark.slow
def test_a_converted_head(method, home, tmp_path):
    def drafted(head):
        config = {"model": head, "adaptive": False, "num_speculative_tokens": 2}
        with Runner(TARGET, n_threads=1, speculative_config=config) as runner:
            chunks = list(runner.stream("Hello world", **GUESSABLE))
            guessed = [chunk.drafter for chunk in chunks]
            return runner.describe()["head"]["path"], guessed, chunks[-1].result.logits_digest

    source = INPUTS / method
    _, fresh, _ = drafted(shutil.copytree(source, tmp_path / "copy"))
    with Runner(TARGET, n_threads=1, speculative_config={"method": "none"}) as runner:
        plain = runner.generate("Hello world", **GUESSABLE).logits_digest
    file = place(STORED / f"{method}.head.gguf", stored.head_file(home, source, method, TARGET))
    place_manifest(file.parent, source)
    before = files_in(home / "converted")
    assert drafted(source) == (str(file), fresh, plain)
    assert method in fresh
    assert files_in(home / "converted") == before


def test_self_tests(home):
    """A marker vouches for one file on one build, so the release's must not spare another its test."""
    folder = shutil.copytree(STORED / "selftest", home / "selftest")
    released = files_in(folder)
    assert described("mine")["exact"]
    [marker], ours = released, files_in(folder).keys() - released.keys()
    assert ours and released.items() <= files_in(folder).items()

    for path in ours:
        place(marker, path)
    before = files_in(folder)
    assert described("mine")["exact"]
    assert files_in(folder) == before


@pytest.mark.slow
def test_a_receipt():
    assert printed("verify", "--receipt", STORED / "receipt.json", "-m", TARGET)["identical"]


def test_a_saved_chat_and_the_typed_history(home):
    shutil.copytree(STORED / "home", home, dirs_exist_ok=True)
    _, options, messages = chat_files.load_chat(STORED / "chat.json")
    assert (options, [message["content"] for message in messages]) == (
        {"temperature": 0.25},
        ["Be brief.", "Café?"],
    )
    chat_files.add_to_history("More")
    assert chat_files.read_history() == ["Café?", "More"]


def test_a_hint_that_was_given(home):
    shutil.copytree(STORED / "home", home, dirs_exist_ok=True)
    assert not first_hint()


@pytest.mark.slow
def test_stored_prompts_and_marks_of_another_build_change_no_reply(home, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED / "home", home, dirs_exist_ok=True))
    before = files_in(home / "openings") | files_in(home / "selftest")
    result = printed(*stored.REMEMBERED_RUN, "--prompt-cache", home / "openings")
    receipt = json.loads((STORED / "receipt.json").read_text())
    assert (result["logits_digest"], result["stats"]["cached_tokens"]) == (receipt["logits_digest"], 0)
    assert before.items() <= files_in(home).items()


def test_the_planners_memory(caplog):
    [file], planner = (STORED / "home" / "planner" / "v1").iterdir(), Planner([[]], 1.0, Limits())
    learned.recall(planner, file)
    assert planner.costs.shape == pytest.approx(json.loads(file.read_text())["costs"]) and not caplog.messages
