"""All that the release's user docs show is still there."""

import json
import shutil

import pytest
from released_support import DRAFT, RECORDED, TARGET, command, empty_hub, printed, snapshot
from released_surface import AREAS, broken, help_facts, served, shape, signature_facts
from systems import press_ctrl_c

from localspec import IncompatibleError, Runner


@pytest.fixture(autouse=True)
def asked(tmp_path, monkeypatch):
    """The paths that the hub is asked for."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    with empty_hub() as (address, paths):
        monkeypatch.setenv("HF_ENDPOINT", address)
        yield paths


@pytest.mark.parametrize("area", AREAS)
@pytest.mark.slow
def test_the_surface_is_whole(area):
    released = json.loads((RECORDED / f"{area}.json").read_text())
    problems = broken(released, AREAS[area]())
    assert released and not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("changed", "problem"),
    [
        (lambda a, b=1, *, c=2: 0, None),
        (lambda a=0, b=1, d=3, c=2, *, e=4: 0, None),
        (lambda a, b=1: 0, "f lost: keyword c"),
        (lambda a, b=1, *, see=2: 0, "f lost: keyword c"),
        (lambda a, d=3, b=1, *, c=2: 0, "f lost: argument 1 is b"),
        (lambda a, *, b=1, c=2: 0, "f lost: argument 1 is b"),
        (lambda a, /, b=1, *, c=2: 0, "f lost: keyword a"),
        (lambda a, b, *, c=2: 0, "f now requires b"),
        (lambda a, b=1, *, c=2, d: 0, "f now requires d"),
        (lambda a, b=5, *, c=2: 0, "f lost: b defaults to 1"),
    ],
)
def test_only_additions_to_a_signature_pass(changed, problem):
    problems = broken({"f": signature_facts(lambda a, b=1, *, c=2: 0)}, {"f": signature_facts(changed)})
    assert problem in problems if problem else not problems


def test_only_additions_to_flags_and_json_pass():
    text = "Options:\n  -m, --model NAME  The model.\n  --raw / --no-raw  Skips\n       the template.\n"

    def problems(changed):
        return broken({"run": help_facts(text)}, {"run": help_facts(changed)})

    assert not problems(text + "  --new N  More.\n")
    assert problems(text.replace("-m, ", "")) == ["run lost: -m="]
    assert problems(text.replace(" / --no-raw", " X")) == ["run lost: --no-raw", "run lost: --raw"]
    assert problems(text.replace("model.", "model.\n      [required]")) == ["run now requires --model="]
    old = {"run": shape({"rows": [{"n": 1}]})}
    assert not broken(old, {"run": shape({"rows": [{"n": 0.5, "m": 1}], "more": None})})
    assert broken(old, {"run": shape({"rows": [{"n": "1"}]})}) == ["run lost: rows[].n is number"]


@pytest.mark.slow
def test_exit_statuses_and_the_debug_variable(asked):
    assert command("--version").returncode == 0
    assert command("run", "--no-such-flag").returncode == 2
    assert command("run", "Hi", "-m", TARGET, "--top-p", 7).returncode == 2
    refused = command("check", TARGET, "--method", "mtp", "--json")
    assert (refused.returncode, json.loads(refused.stdout)["ok"]) == (2, False)
    failed, debugged = command("pull", "acme/absent"), command("pull", "acme/absent", LOCALSPEC_DEBUG=1)
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False)
    assert (debugged.returncode, "Traceback" in debugged.stderr) == (1, True)
    assert any("acme/absent" in path for path in asked), "HF_ENDPOINT was not used"


@pytest.mark.slow
def test_the_key_variable_and_the_status_of_ctrl_c():
    with served(LOCALSPEC_API_KEY="secret") as (process, ask):
        assert ask("/v1/models")[0] == 401
        assert ask("/v1/models", Authorization="Bearer secret")[0] == ask("/health")[0] == 200
        press_ctrl_c(process)
        assert process.wait() == 130


@pytest.mark.slow
def test_the_kernels_variable():
    chosen = ("off", "scalar")
    assert [printed("show", DRAFT, LOCALSPEC_KERNELS=name)["exact"] for name in chosen] == [False, True]


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        *(("LOCALSPEC_HOME", "hub"), ("HF_HOME", "hub"), ("XDG_CACHE_HOME", "huggingface/hub")),
        *(("HF_HUB_CACHE", ""), ("HUGGINGFACE_HUB_CACHE", "")),
    ],
)
def test_variables_that_place_downloads(variable, below, tmp_path, monkeypatch):
    file = shutil.copy(DRAFT, snapshot(tmp_path / below, "acme/tiny") / "tiny-Q8_0.gguf")
    monkeypatch.setenv(variable, str(tmp_path))
    with Runner("acme/tiny:q8_0", n_threads=1) as runner:
        assert file.samefile(runner.describe()["target"]["path"])


def test_the_ollama_variable(tmp_path):
    for folder in ("manifests/tiny", "blobs"):
        (tmp_path / folder).mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": "sha256:1"}
    (tmp_path / "manifests/tiny/latest").write_text(json.dumps({"layers": [layer]}))
    blob = shutil.copy(DRAFT, tmp_path / "blobs/sha256-1")
    assert str(blob) in [model["path"] for model in printed("list", OLLAMA_MODELS=tmp_path)]


def test_speculative_keys_that_need_a_repository_or_mtp(localspec_home):
    folder = snapshot(localspec_home / "hub", "acme/tiny")
    (folder.parents[1] / "refs/main").rename(folder.parents[1] / "refs/old")
    files = [shutil.copy(DRAFT, folder / f"tiny-{quant}.gguf") for quant in ("Q5_1", "Q8_0")]
    config = {"model": "acme/tiny", "quantization": "q5_1", "revision": "old"}
    with Runner(TARGET, n_threads=1, speculative_config=config) as runner:
        assert files[0].samefile(runner.describe()["draft"]["path"])
    for config in ({"method": "mtp"}, {"method": "deepseek_mtp"}, {"mtp": True}):
        with pytest.raises(IncompatibleError, match="MTP"):
            Runner(TARGET, speculative_config=config)
