"""The share of real JSON schemas that can be enforced, and a search for invalid output under them.

FOLDER holds files in the form of JSONSchemaBench's `maskbench/data`: a schema with labelled instances.
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path

import jsonschema
import numpy as np

from localspec.config.request import RequestOptions
from localspec.engine.native import lib
from localspec.engine.vocabulary import Vocabulary
from localspec.errors import InputError
from localspec.grammar.compiler import Grammar, Grammars
from localspec.grammar.cursor import Cursor


def takes(grammar: Grammar, text: str) -> bool:
    matcher = grammar.start.deep_copy()
    return (
        matcher.consume_tokens([grammar.tokens.of_byte[b] for b in text.encode()]) and matcher.is_accepting()
    )


def random_text(grammar: Grammar, seed: int) -> str | None:
    """A random text of the grammar, a byte at a time, or None if it has not ended after 2,000."""
    rng, matcher, text = np.random.default_rng(seed), Cursor(grammar).place.matcher, b""
    tokens = np.array([grammar.tokens.of_byte[byte] for byte in range(32, 127)])
    weights = np.array([30.0 if chr(byte) in '"]},' else 1.0 for byte in range(32, 127)])
    while len(text) < 2000 and not matcher.is_error():
        if matcher.is_accepting():
            return text.decode()
        allowed = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")[tokens]
        if not allowed.any():
            break
        choice = int(np.argmax(allowed * weights / rng.exponential(size=len(tokens))))
        matcher.consume_token(int(tokens[choice]))
        text += bytes([32 + choice])
    return None


def cause(error: InputError) -> str:
    text = re.sub(r"^json_schema at \S*?([^/\s]*) ", r"\1 ", str(error))
    return re.sub(r"^\S+ cannot be used: |[\"'].*|(?<=format):.*", "", text)[:70]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file, of which only the tokenizer is read")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--samples", type=int, default=3, help="random texts for each schema")
    parser.add_argument("--verbose", action="store_true", help="print each refusal")
    args = parser.parse_args()
    params = lib.llama_model_default_params()
    params.vocab_only = True
    grammars = Grammars(Vocabulary(lib.llama_model_load_from_file(bytes(args.model), params)))
    counts, causes = Counter(), Counter()
    for path in sorted(args.folder.glob("*.json")):
        case = json.loads(path.read_text(encoding="utf-8"))
        counts["schemas"] += 1
        try:
            grammar = grammars.for_options(RequestOptions(json_schema=case["schema"]))
        except InputError as error:
            counts["refused"] += 1
            causes[cause(error)] += 1
            if args.verbose:
                print(path.name, error)
            continue
        for test in case.get("tests", ()):
            taken = takes(grammar, json.dumps(test["data"], ensure_ascii=False))
            counts[
                f"{'valid' if test['valid'] else 'invalid'} instances {'taken' if taken else 'barred'}"
            ] += 1
            if taken and not test["valid"]:
                print("INVALID INSTANCE", path.name, json.dumps(test["data"])[:200])
        for text in filter(None, (random_text(grammar, seed) for seed in range(args.samples))):
            try:
                jsonschema.validators.validator_for(case["schema"])(case["schema"]).validate(json.loads(text))
                counts["random texts valid"] += 1
            except jsonschema.ValidationError as error:
                counts["random texts invalid"] += 1
                print("INVALID TEXT", path.name, error.json_path, error.message[-200:])
            except Exception:  # such as a pattern that Python's re cannot read
                counts["random texts that jsonschema cannot judge"] += 1
    for name, count in [*sorted(counts.items()), *causes.most_common(25)]:
        print(f"{count:6} {name}")


if __name__ == "__main__":
    main()
