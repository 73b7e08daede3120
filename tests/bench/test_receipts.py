"""`run --receipt` and `verify --receipt`."""

import json
import shutil

import pytest
from fuzzing import fuzz, mutate_bytes, mutate_json
from tiny import CHATML, write_model
from typer.testing import CliRunner

from localspec import Runner
from localspec.bench.receipt import read_receipt, receipt_for, write_receipt
from localspec.bench.replay import replay
from localspec.cli.app import build_app
from localspec.cli.flags import Flags
from localspec.cli.verify import _settings_for
from localspec.engine.kernels import binding
from localspec.errors import InputError

SMALL = {"n_embd": 64, "n_ff": 64, "n_head": 2, "n_head_kv": 1, "quant": "q8_0"}
APP = build_app()


def localspec(*arguments, status=0):
    done = CliRunner().invoke(APP, list(map(str, arguments)))
    assert done.exit_code == status, done.output
    return done.stdout if status != 2 else done.stderr


@pytest.fixture(autouse=True)
def _tiles_on_any_cpu(monkeypatch):
    monkeypatch.setenv(binding.CHOICE_VARIABLE, binding.instruction_sets()[0])


@pytest.fixture
def record(tiny, tmp_path):
    """`record(*flags)` runs a prompt without a seed, and returns its receipt's path."""

    def run(*flags, model=None):
        path, given = tmp_path / "receipt.json", ("-m", model or tiny(**SMALL), "--max-tokens", 12, *flags)
        printed = json.loads(
            localspec("run", "Hello café", "--no-stdin", "--json", "--receipt", path, *given)
        )
        stored = json.loads(path.read_bytes())
        for name in ("text", "token_ids", "logits_digest", "exact", "numerics", "portable"):
            assert stored[name] == printed[name]
        return path

    return run


def edit(path, **changes):
    fields = json.loads(path.read_bytes())
    path.write_text(json.dumps(fields | {name: change(fields[name]) for name, change in changes.items()}))


def failure(path, *flags):
    verdict = json.loads(localspec("verify", "--receipt", path, "--json", *flags, status=1))
    assert not verdict["identical"]
    assert localspec("verify", "--receipt", path, *flags, status=1) == f"different: {verdict['difference']}\n"
    return verdict["cause"], verdict["position"], verdict["difference"]


def test_a_reply_replays_from_a_moved_file_on_other_kernels_and_with_a_draft(
    record, tiny, tmp_path, monkeypatch
):
    model = shutil.copy(tiny(**SMALL), tmp_path / "model.gguf")
    flags = (
        "--temperature 1.3 --repeat-penalty 1.2 --logit-bias 50=3 --cache-type-k q8_0 --rope-freq-base 500"
    )
    path = record(*flags.split(), "--system", "Be brief.", model=model)
    assert read_receipt(path).portable
    assert localspec("verify", "--receipt", path) == "identical tokens and logits (12 tokens)\n"
    moved = shutil.move(model, tmp_path / "moved.gguf")
    assert "is not here. Give its file with -m" in localspec("verify", "--receipt", path, status=2)
    monkeypatch.setenv(binding.CHOICE_VARIABLE, "scalar")
    drafting = "-d", tiny(noise=0.05, **SMALL), "--no-adaptive", "--threads", 3, "--n-batch", 5
    assert json.loads(localspec("verify", "--receipt", path, "-m", moved, "--json", *drafting))["identical"]


def test_the_templates_date_cannot_matter(record, tmp_path):
    clock = "{{ strftime_now('%H:%M:%S.%f') }}"
    path = record("--seed", 1, model=write_model(tmp_path / "m.gguf", chat_template=clock + CHATML, **SMALL))
    first = read_receipt(path).prompt_token_ids
    localspec("verify", "--receipt", path)
    assert read_receipt(record("--seed", 1, model=tmp_path / "m.gguf")).prompt_token_ids != first


def test_constraints_replay_without_their_files(record, tmp_path):
    for flag, text in {"--grammar": "root ::= [a-f]{20}", "--json-schema": '{"enum": ["yes", "no"]}'}.items():
        (tmp_path / "constraint").write_text(text)
        path = record(flag, tmp_path / "constraint")
        (tmp_path / "constraint").unlink()
        localspec("verify", "--receipt", path)


def test_a_constraint_waits_for_reasoning_that_the_prompt_opened(record, tmp_path):
    model = write_model(tmp_path / "m.gguf", chat_template=CHATML + "<think>\n{# </think> #}", **SMALL)
    path = record("--regex", "[0-9]{30}", "--seed", 1, model=model)
    assert read_receipt(path).reasoning == "opened"
    localspec("verify", "--receipt", path)
    edit(path, reasoning=lambda _: None)
    assert failure(path)[0] == "output"


def test_tools_replay(tiny, tmp_path):
    """No flag of `run` gives tools, so this receipt is written from a runner."""
    function = {"name": "f", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    options = {"tools": [{"type": "function", "function": function}], "tool_choice": "required", "seed": 1}
    with Runner(tiny(**SMALL), n_threads=1) as runner:
        stream = runner.stream([{"role": "user", "content": "Hello"}], max_tokens=12, **options)
        result = list(stream)[-1].result
        write_receipt(
            path := tmp_path / "receipt", receipt_for(runner._loaded, stream._ticket.request, result)
        )
    localspec("verify", "--receipt", path)
    edit(path, options=lambda options: options | {"tools": [], "tool_choice": None})
    assert failure(path)[:2] == ("output", 1)


@pytest.mark.slow
def test_a_failure_says_why(record, tiny, monkeypatch):
    path = record("--seed", 1, "--temperature", 2)
    original = path.read_bytes()
    cause, _, why = failure(path, "-m", tiny(noise=0.05, **SMALL))
    assert cause == "file" and why.startswith("another file")
    cause, position, why = failure(path, "--cache-type-k", "q4_0")
    assert (cause, position) == ("settings", 1) and "cache_type_k is 'q4_0', not 'f16'" in why
    assert "other settings: seed is 2, not 1" in failure(path, "--seed", 2)[2]
    assert failure(path, "--max-tokens", 5)[:2] == ("settings", 6)
    assert failure(path, "--max-tokens", 50)[:2] == ("settings", 13)
    for changes, expected, words in [
        ({"numerics": lambda n: n + 1}, ("numerics", None), "other numerics"),
        ({"token_ids": lambda ids: [*ids[:4], ids[4] + 1, *ids[5:]]}, ("output", 5), "token 5 is"),
        ({"row_digests": lambda rows: [*rows[:7], "0" * 32, *rows[8:]]}, ("output", 8), "differ at token 8"),
        ({"logits_digest": lambda _: "0" * 32}, ("output", None), "another logits_digest"),
        ({"text": lambda text: text + "!"}, ("output", None), "another text"),
    ]:
        edit(path, **changes)
        *found, why = failure(path)
        assert tuple(found) == expected and words in why and "portable" not in why
        path.write_bytes(original)
    with monkeypatch.context() as patch:
        patch.setenv(binding.CHOICE_VARIABLE, "off")
        why = failure(path)[2]
        assert "the kernel for Q8_0 is 'stock'" in why and why.endswith("depend on the machine: the replay.")
        record()
    assert failure(path)[2].endswith("depend on the machine: the receipt.")


def test_every_shard_is_identified(record, tmp_path):
    path = record(model=write_model(tmp_path / "m.gguf", shards=3, **SMALL))
    localspec("verify", "--receipt", path)
    last = tmp_path / "m-00003-of-00003.gguf"
    last.write_bytes(last.read_bytes() + b"\0")
    assert failure(path)[0] == "file"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_receipt_reads_as_editors_save_it(record, encoding):
    path = record("--stop", "café")
    receipt, text = (
        read_receipt(path),
        json.dumps(json.loads(path.read_bytes()), indent=2, ensure_ascii=False),
    )
    path.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode(encoding))
    assert read_receipt(path) == receipt


@pytest.mark.slow
def test_bad_input_gets_one_line(record, tiny, tmp_path):
    def error(*arguments):
        [line] = localspec(*arguments, status=2).splitlines()
        return line

    path = record()
    original = path.read_bytes()
    assert "its own prompt" in error("verify", "--receipt", path, "Hello")
    assert "Cannot read the receipt" in error("verify", "--receipt", tmp_path / "absent")
    assert "Cannot write" in error("run", "Hello", "-m", tiny(**SMALL), "--receipt", tmp_path)
    for changes, words in [
        ({"version": lambda _: 2}, "of version 2"),
        ({"format": lambda _: None}, "is not a receipt"),
        ({"model": lambda _: "someone/something"}, "is not here"),
        ({"prompt_token_ids": lambda _: [10**6]}, "has no token 1000000"),
        ({"row_digests": lambda rows: rows[1:]}, "a digest for each token"),
        ({"options": lambda options: options | {"seed": None}}, "options has no seed"),
        ({"settings": lambda _: {"cache_type_k": "f8"}}, "is damaged: cache_type_k must be"),
    ]:
        edit(path, **changes)
        assert words in error("verify", "--receipt", path)
        path.write_bytes(original)
    path.write_bytes(original[:-40])
    assert "not JSON" in error("verify", "--receipt", path)


def test_fuzz_receipts(record):
    path = record("--seed", 1, "--context-length", 64)
    data, original = path.read_bytes(), read_receipt(path)
    words = ["opened", "version", "seed", "regex", "q8_0", "n_threads"]

    def case(rng):
        changed = json.dumps(mutate_json(rng, json.loads(data), words)).encode()
        path.write_bytes(mutate_bytes(rng, data) if rng.random() < 0.3 else changed)
        receipt = read_receipt(path)
        if not replay(receipt, _settings_for(receipt, Flags({}))).cause:
            assert (receipt.token_ids, receipt.row_digests) == (original.token_ids, original.row_digests)

    fuzz(case, 150, allowed=(InputError,))
