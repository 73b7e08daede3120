"""Records a release: `PYTHONPATH=CHECKOUT python tests/released/record.py CHECKOUT [PART...]`.

CHECKOUT is a built checkout of the release. Its test helpers generate the inputs, and its localspec writes
the rest. A PART is `inputs`, `stored`, `later` or an area of the surface; the default is all.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import released_stored as stored
from released_support import DRAFT, RECORDED, TARGET, command, empty_hub, printed, snapshot
from released_surface import AREAS

import localspec

WIDTH = 32
NOT_FOR_USERS = ("architecture", "kernels", "planner", "performance")
SENTENCE = "Hello world, the quick brown fox jumps over the lazy dog"
INPUTS, STORED = TARGET.parent, RECORDED / "stored"
TEMPLATE = (
    "{% if tools %}<tools>{{ tools | tojson }}</tools> Call with <tool_call></tool_call>.{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    '<tool_call>\n{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% endif %}{% endif %}{# </think> #}"
)


def write_inputs():
    import ggml_head_checkpoints as made
    import head_checkpoints
    from hf_checkpoints import write_checkpoint
    from tiny import write_model

    sizes = {"n_embd": WIDTH, "n_head": 1, "n_head_kv": 1, "chat_template": TEMPLATE}
    write_model(
        TARGET, quant="q8_0", n_layer=6, n_ff=320, **sizes
    )  # large enough for `auto` to take the draft
    write_model(DRAFT, quant="q8_0", n_layer=1, n_ff=WIDTH, **sizes)
    small = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    write_checkpoint(INPUTS / "checkpoint", dtype="F16", tie_word_embeddings=True, **small)
    for head in (
        made.original_medusa(outputs=False, width=WIDTH),
        made.mlp(width=WIDTH, tie_weights=True),
        made.eagle(width=WIDTH, inner=WIDTH, has=()),
    ):
        head.tensors = {name: tensor.astype("f2") for name, tensor in head.tensors.items()}
        head.save(INPUTS / head.method)
    head_checkpoints.WIDTH = WIDTH
    head_checkpoints.write_head(INPUTS / "eagle3", head_checkpoints.eagle(third=True))


def write_stored():
    home = Path(os.environ["LOCALSPEC_HOME"])
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    stored.register(home)

    tuning = printed("tune", "-m", "mine", "--threads", 3, "--budget", 20)
    assert Path(tuning["file"]) == stored.tuning_file(home, home / "target.gguf", tuning["cpu"])
    shutil.copy(tuning["file"], STORED / "tuning.json")
    shutil.rmtree(home / "tuned")
    (STORED / "sweep-printed.json").write_text(json.dumps({"rows": stored.sweep()["rows"]}) + "\n")
    shutil.copy(*(home / "sweeps").iterdir(), STORED / "sweep.json")

    Path("replies.txt").write_text(f"{SENTENCE}.\n" * 400)
    printed("trim", "-d", DRAFT, "--data", "replies.txt", "-o", "kept.vocab", "--min-coverage", 0.99)
    shutil.copy("kept.vocab", STORED / "draft.vocab")
    shutil.rmtree(home / "selftest")
    with stored.suffix_runner(STORED / "replies.cache") as runner:
        runner.generate("1", choices=[SENTENCE], temperature=0)
    shutil.copytree(home / "selftest", STORED / "selftest")

    shutil.copytree(INPUTS / "checkpoint", snapshot(home / "hub", "acme/tiny"), dirs_exist_ok=True)
    assert command("pull", "acme/tiny").returncode == 0
    shutil.copytree(home / "converted", STORED / "converted", ignore=shutil.ignore_patterns(".locks"))
    path = Path(command("pull", INPUTS / "checkpoint").stdout.strip())
    assert path == stored.conversion_folder(home, INPUTS / "checkpoint") / "checkpoint-q8_0.gguf"
    manifest = (path.parent / "source.json").read_text()
    (STORED / "source.json").write_text(manifest.replace(str(INPUTS / "checkpoint"), "FOLDER"))
    for method in stored.HEADS:
        path = Path(command("pull", INPUTS / method, "--target", TARGET).stdout.strip())
        assert path == stored.head_file(home, INPUTS / method, method, TARGET), path
        shutil.copy(path, STORED / f"{method}.head.gguf")


def write_later_files():
    """The formats that came with 1a940b6. The older ones stay as the release before it wrote them."""
    from localspec.cli import chat_files
    from localspec.models.universal_draft import first_hint

    home, folder = Path(os.environ["LOCALSPEC_HOME"]), STORED / "home"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copy(TARGET, "target.gguf")
    printed(*stored.REMEMBERED_RUN, "--prompt-cache", home / "openings", "--receipt", STORED / "receipt.json")
    receipt = (STORED / "receipt.json").read_text()
    (STORED / "receipt.json").write_text(receipt.replace(str(Path("target.gguf").absolute()), "target.gguf"))
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Café?"}]
    chat_files.save_chat(STORED / "chat.json", chat_files.Saved("target", {"temperature": 0.25}, turns))
    chat_files.add_to_history("Café?")
    assert first_hint()
    for pattern in ("planner/v1/*", "openings/*/*.rows", "history.json", "hints/*/*", "selftest/*/*-trial"):
        file = max(home.glob(pattern))
        (folder / file.relative_to(home)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder / file.relative_to(home))


def write_surface(area, words):
    """Of what the release has, only the names that are among the `words` of its user docs."""

    def shown(text):
        bare = re.sub(r" is (checked|text|number|boolean)$| defaults to .*|^is (called|awaited)$", "", text)
        name = (re.findall(r"[A-Za-z_][\w-]*", bare) or ["__"])[-1]
        return (
            area == "server" or name.startswith("__") or name.lower() in words
        )  # its shapes are other APIs'

    kept = {owner: sorted(filter(shown, set(facts))) for owner, facts in AREAS[area]().items()}
    lines = [
        f"{json.dumps(owner)}: {json.dumps(kept[owner])}"
        for owner in kept
        if area != "library" or shown(owner)
    ]
    (RECORDED / f"{area}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main(checkout, *parts):
    checkout = Path(checkout).resolve()
    assert Path(localspec.__file__).is_relative_to(checkout), "PYTHONPATH must name the checkout"
    sys.path += [str(checkout / "tests" / folder) for folder in ("", "heads", "models")]
    pages = [
        page
        for page in (checkout / "README.md", *checkout.glob("docs/*.md"))
        if page.stem not in NOT_FOR_USERS
    ]
    words = set(re.findall(r"[a-z_][\w-]*", " ".join(page.read_text("utf-8") for page in pages).lower()))
    writers = {"inputs": write_inputs, "stored": write_stored, "later": write_later_files}
    for part in parts or (*writers, *AREAS):
        with tempfile.TemporaryDirectory() as folder, empty_hub() as (hub, _):
            os.chdir(folder)
            os.environ.update(HOME=folder, LOCALSPEC_HOME=f"{folder}/home", HF_ENDPOINT=hub)
            write_surface(part, words) if part in AREAS else writers[part]()


if __name__ == "__main__":
    main(*sys.argv[1:])
