import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from hf_checkpoints import write_checkpoint
from mock_hub import COMMIT
from tiny import write_model

from localspec.errors import DownloadError, ModelFileError, StorageError
from localspec.gguf_header import read_header
from localspec.models.fetch import fetch, local_path
from localspec.models.ref import resolve
from localspec.models.store import remove

FILE = "m-Q4_K_M.gguf"
SMOL = "smollm2_135m"


@pytest.fixture
def content(hub, tiny):
    hub.add("org/m", {FILE: tiny(), "m-Q8_0.gguf": tiny(quant="q8_0")})
    return tiny().read_bytes()


@pytest.fixture
def checkpoint(hub, tmp_path):
    """SmolLM2's GGUF repository is closed, and its safetensors repository holds a tiny model."""
    ref = resolve(SMOL)
    hub.statuses[ref.gguf.repo] = 403
    hub.add(ref.safetensors.repo, write_checkpoint(tmp_path / "checkpoint", shards=2))


def test_a_download_is_quiet_reports_progress_and_happens_once(hub, content, localspec_home, capfd):
    ref, reports = resolve("org/m"), []
    assert local_path(ref) is None
    path = fetch(ref, lambda *report: reports.append(report))

    assert path.read_bytes() == content
    done = [done for what, done, total in reports if what == f"Downloading {FILE}" and total == len(content)]
    assert done == sorted(done) and done[0] == 0 and done[-1] == len(content)
    assert capfd.readouterr() == ("", "")
    assert huggingface_hub.try_to_load_from_cache("org/m", FILE, localspec_home / "hub") == str(path)
    hub.requests.clear()
    assert fetch(ref) == fetch(resolve("org/m:q4_k_m")) == fetch(resolve(f"org/m:{FILE}")) == path
    assert hub.requests == []


@pytest.mark.parametrize("says_so", [True, False])
def test_a_file_system_without_links_gets_the_file_itself(hub, content, monkeypatch, says_so):
    def symlink_to(*_):
        if says_so:
            raise PermissionError

    monkeypatch.setattr(Path, "symlink_to", symlink_to)
    path = fetch(resolve("org/m"))
    assert path.read_bytes() == content and local_path(resolve("org/m")) == path


def test_a_key_downloads_its_recorded_file_and_finds_other_quantisations(hub, tiny):
    source = resolve("qwen3_8b").gguf
    hub.add(source.repo, {source.file: tiny(), "Qwen3-8B-Q8_0.gguf": tiny(quant="q8_0")})
    assert fetch(resolve("qwen3_8b")).parts[-2:] == (source.revision, source.file)
    assert fetch(resolve("qwen3_8b:q8_0")).read_bytes() == tiny(quant="q8_0").read_bytes()


def test_a_cut_download_gets_no_name_and_resumes(hub, content, localspec_home):
    ref, half = resolve("org/m"), len(content) // 2
    hub.stop_at[FILE] = half
    with pytest.raises(DownloadError, match=rf"{FILE} stopped at {half:,} of"):
        fetch(ref)
    assert local_path(ref) is None
    assert list(localspec_home.rglob("*.gguf")) == []

    hub.stop_at.clear()
    hub.requests.clear()
    assert fetch(ref).read_bytes() == content
    assert hub.transfers(FILE) == [f"bytes={half}-"]


def test_a_connection_that_keeps_dropping_still_finishes(hub, content):
    hub.most_per_request = len(content) // 8 + 1
    assert fetch(resolve("org/m")).read_bytes() == content
    assert len(hub.transfers(FILE)) == 8


@pytest.mark.parametrize("honours_ranges", [True, False])
@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space left"), StorageError)],
)
def test_ctrl_c_or_a_full_disk_keeps_the_part_for_later(hub, content, failure, raised, honours_ranges):
    def fail(what, done, total):
        if done:
            raise failure

    hub.honours_ranges = honours_ranges
    with pytest.raises(raised):
        fetch(resolve("org/m"), fail)
    assert local_path(resolve("org/m")) is None
    assert fetch(resolve("org/m")).read_bytes() == content
    assert hub.transfers(FILE)[-1].startswith("bytes=")


def test_too_little_space_is_found_before_downloading(hub, content, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(StorageError, match=f"{FILE} needs"):
        fetch(resolve("org/m"))
    assert hub.transfers(FILE) == []


def test_wrong_bytes_are_discarded(hub, content):
    hub.corrupts = True
    with pytest.raises(DownloadError, match="arrived damaged"):
        fetch(resolve("org/m"))
    hub.corrupts = False
    assert fetch(resolve("org/m")).read_bytes() == content


def test_a_file_damaged_later_says_how_to_get_it_again(content):
    ref = resolve("org/m")
    os.truncate(fetch(ref), 2000)
    with pytest.raises(ModelFileError, match="localspec rm org/m"):
        fetch(ref)
    remove(ref)
    assert fetch(ref).read_bytes() == content


def test_every_shard_is_fetched(hub, tmp_path):
    write_model(tmp_path / "m-Q8_0.gguf", shards=3)
    hub.add("org/m", {f"Q8_0/{path.name}": path for path in tmp_path.iterdir()})
    ref = resolve("org/m:q8_0")
    hub.stop_at["Q8_0/m-Q8_0-00003-of-00003.gguf"] = 100
    with pytest.raises(DownloadError, match="00003-of-00003"):
        fetch(ref)
    assert local_path(ref) is None

    hub.stop_at.clear()
    assert len(read_header(fetch(ref)).shards) == 3
    assert hub.transfers("00001-of-00003") == [None]


@pytest.mark.parametrize("spec", ["org/m", SMOL])
@pytest.mark.slow
def test_two_processes_share_one_download(hub, content, checkpoint, spec):
    script = (
        "from localspec.models import fetch, ref; import logging; logging.disable()\n"
        f"print(fetch.fetch(ref.resolve({spec!r})))"
    )
    command = [sys.executable, "-Xutf8", "-c", script]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    paths = [child.communicate()[0].decode().strip() for child in children]
    assert paths == [str(local_path(resolve(spec)))] * 2
    assert hub.transfers(FILE if spec == "org/m" else "00001-of-00002") == [None]


@pytest.mark.parametrize(
    ("spec", "revision", "message"),
    [
        ("org/absent", None, "no org/absent.*404"),
        ("org/gated", None, "HF_TOKEN"),
        ("org/busy", None, "HTTP 503"),
        ("org/m", "absent", "at that revision"),
        ("org/m:q6_k", None, "no q6_k GGUF file.*q4_k_m, q8_0"),
        ("org/m:other.gguf", None, r"no org/m/other\.gguf"),
    ],
)
def test_what_cannot_be_had_is_explained(hub, content, spec, revision, message):
    hub.statuses = {"org/gated": 401, "org/busy": 503}
    with pytest.raises(DownloadError, match=message):
        fetch(resolve(spec, revision=revision))


def test_no_connection_and_offline_mode_are_explained(hub, monkeypatch):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(DownloadError, match=f"Cannot get .* from {hub.url}"):
        fetch(resolve(SMOL))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(DownloadError, match="HF_HUB_OFFLINE"):
        fetch(resolve(SMOL))


def test_a_rate_limit_is_waited_out(hub, content, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    hub.limits_rate = True
    assert fetch(resolve("org/m")).read_bytes() == content
    assert len(hub.refused) >= 3  # the listing, the description and the transfer


def test_a_file_too_large_for_plain_http_goes_through_the_library(hub, content, monkeypatch):
    def through_xet(url, file, *, tqdm_class, **_):
        tqdm_class(total=len(content)).update(file.write(content))

    reports = []
    monkeypatch.setattr("huggingface_hub.constants.MAX_HTTP_DOWNLOAD_SIZE", 1000)
    with pytest.raises(DownloadError, match="hf_xet"):
        fetch(resolve("org/m"))
    monkeypatch.setattr("huggingface_hub.file_download.http_get", through_xet)
    assert fetch(resolve("org/m"), lambda *report: reports.append(report)).read_bytes() == content
    assert reports == [(f"Downloading {FILE}", len(content), len(content))] and hub.transfers(FILE) == []


def test_the_token_is_sent(hub, content, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._headers.get_token", lambda: "made-up")
    fetch(resolve("org/m"))
    assert hub.requests[0][2]["authorization"] == "Bearer made-up"


def test_revisions_are_kept_apart(hub, content):
    assert fetch(resolve("org/m", revision="v1")).parent.name == COMMIT
    assert local_path(resolve("org/m", revision="v1")).parent.name == COMMIT
    assert local_path(resolve("org/m", revision="a" * 40)) is None


def test_the_cache_follows_the_environment(hub, content, monkeypatch, localspec_home, tmp_path):
    monkeypatch.delenv("LOCALSPEC_HOME")
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    shared = fetch(resolve("org/m"))
    assert shared.is_relative_to(Path.home() / ".cache" / "huggingface" / "hub")

    monkeypatch.setenv("LOCALSPEC_HOME", str(localspec_home))
    assert fetch(resolve("org/m")) == shared
    assert fetch(resolve("org/m:q8_0")).is_relative_to(localspec_home)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    assert fetch(resolve("org/m")).is_relative_to(tmp_path / "hub")


@pytest.mark.parametrize("status", [403, 404, None])
@pytest.mark.slow
def test_conversion_stands_in_for_a_gguf_that_cannot_be_had(hub, checkpoint, tiny, caplog, status):
    ref = resolve(f"{SMOL}:q4_0")
    hub.add(ref.gguf.repo, {"m-Q8_0.gguf": tiny()})
    hub.statuses = {ref.gguf.repo: status} if status else {}
    path = fetch(ref)
    assert "Q4_0" in {tensor.type for tensor in read_header(path).tensors}
    assert f"converted from {ref.safetensors.repo}" in caplog.text
    hub.requests.clear()
    assert fetch(ref) == local_path(ref) == path
    assert hub.requests == []


def test_a_cached_checkpoint_converts_without_the_hub(hub, checkpoint):
    fetch(resolve(f"{SMOL}:f16"))
    hub.shutdown()
    hub.server_close()
    assert fetch(resolve(f"{SMOL}:f32")).name.endswith("-f32.gguf")


def test_a_passing_failure_does_not_start_a_conversion(hub, checkpoint):
    hub.statuses[resolve(SMOL).gguf.repo] = 503
    with pytest.raises(DownloadError, match="503"):
        fetch(resolve(SMOL))


def test_a_repository_of_safetensors_is_converted(hub, tmp_path):
    hub.add("org/plain", write_checkpoint(tmp_path, "qwen3"))
    assert read_header(fetch(resolve("org/plain:f16"))).architecture == "qwen3"
    with pytest.raises(DownloadError, match="no iq1_s GGUF"):
        fetch(resolve("org/plain:iq1_s"))


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched(hub, tmp_path):
    hub.add("org/odd", write_checkpoint(tmp_path, model_type="mamba"))
    with pytest.raises(ModelFileError, match="'mamba'"):
        fetch(resolve("org/odd"))
    assert hub.transfers("safetensors") == []
