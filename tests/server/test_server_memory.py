"""The server's default context, and a model whose file changes under it."""

import shutil

from server_support import CHAT, HELLO, serving, settings
from systems import overwrite


def test_the_default_context_fits_a_long_prompt(tiny):
    long = {"messages": [{"role": "user", "content": "7" * 4200}], "max_tokens": 1}
    small = {"n_layer": 1, "n_embd": 32, "n_ff": 32, "n_head": 1, "n_head_kv": 1}
    with serving({"a": settings(tiny(**small, context=131072))}) as site:
        assert site.chat("a", **long).usage.prompt_tokens > 4200


def test_a_model_whose_file_changed_fails_once_and_is_loaded_again(tiny, tmp_path):
    path = shutil.copy(tiny(quant="q8_0"), tmp_path / "a.gguf")
    with serving({"a": settings(path), "b": settings(tiny(quant="q8_0", seed=5))}) as site:
        site.chat("a")
        overwrite(path, tiny(quant="q8_0", seed=5))
        status, error = site.refusal(CHAT, {"model": "a", "messages": HELLO})
        assert status == 500 and str(tmp_path) not in error["message"]
        assert site.chat("a", seed=1).logits_digest == site.chat("b", seed=1).logits_digest
