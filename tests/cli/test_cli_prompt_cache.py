"""`--prompt-cache`, the stored opening and `--hybrid`, in real processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from command_line import error_of, json_of, localspec
from tiny_vocab import CHATML

pytestmark = pytest.mark.slow

OPENING = "<|im_start|>system\nYou are a model that was made for a test.<|im_end|>\n"


def test_processes_share_a_folder_and_the_next_one_resumes(tiny, tmp_path):
    model = ["-m", tiny("qwen35"), "--hybrid", "rollback", "--threads", 1, "--prompt-cache", tmp_path]
    run = ["run", "Go on.", "--system", "0123456789" * 30, "--max-tokens", 8, "--seed", 1, *model]
    with ThreadPoolExecutor() as pool:
        together = list(pool.map(lambda _: json_of(*run), range(2)))
    warm = json_of(*run)
    assert warm["stats"]["cached_tokens"] > 300
    assert {reply["logits_digest"] for reply in together} == {warm["logits_digest"]}


def test_check_names_the_flag_and_takes_it(tiny):
    refused = localspec("check", tiny("lfm2"))
    assert refused.returncode == 2 and "--hybrid rollback" in refused.stdout
    assert json_of("check", tiny("lfm2"), "--hybrid", "rollback")["ok"]
    assert "--prompt-cache must be a folder" in error_of("run", "Hi", "-m", tiny(), "--prompt-cache", tiny())


def stored(home):
    return {file.name: file.read_bytes() for file in home.glob("openings/*/*.rows")}


def test_run_keeps_the_templates_opening_and_nothing_of_the_users(tiny, localspec_home, tmp_path):
    run = ["run", "-m", tiny(chat_template=OPENING + CHATML), "--threads", 1, "--max-tokens", 4, "--seed", 1]
    (tmp_path / "off.yaml").write_text("inference: {prompt_cache: {enabled: false}}")
    cold = json_of(*run, "Another question", "-c", tmp_path / "off.yaml")
    assert not stored(localspec_home)

    assert json_of(*run, "Another secret")["stats"]["cached_tokens"] == 0
    [entry] = (kept := stored(localspec_home)).values()
    warm = json_of(*run, "Another question")
    raw = json_of(*run, "--raw", OPENING + "<|im_start|>user\n")["stats"]
    assert warm["logits_digest"] == cold["logits_digest"]
    assert warm["stats"]["cached_tokens"] == raw["prompt_tokens"] == int.from_bytes(entry[12:16], "little")
    assert stored(localspec_home) == kept


def test_an_opening_that_cannot_be_kept_costs_only_time(tiny, localspec_home):
    localspec_home.mkdir()
    (localspec_home / "openings").touch()
    done = localspec("run", "Hi", "-m", tiny(chat_template=OPENING + CHATML), "--max-tokens", 2)
    assert (done.returncode, len(done.stderr.splitlines())) == (0, 1)
