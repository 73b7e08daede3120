"""`--prompt-cache` and `--hybrid`, in real processes."""

from concurrent.futures import ThreadPoolExecutor

from command_line import error_of, json_of, localspec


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
