"""The share of real JSON schemas that can be enforced, and a search for invalid output under them.

FOLDER holds files in the form of JSONSchemaBench's `maskbench/data`: a schema with labelled instances.
"""

import argparse
import json
import re
import sys
from collections import Counter
from pathlib import Path
from random import Random

import jsonschema

from localspec.config.options import RequestOptions
from localspec.errors import InputError
from localspec.grammar.compiler import Grammar, Grammars
from localspec.grammar.json_rules import arguments_json

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "grammar"))
from grammar_support import random_text, takes, vocabulary_of


def compiled(grammars: Grammars, schema: dict, use: str) -> Grammar:
    if use == "format":
        return grammars.for_options(RequestOptions(json_schema=schema))
    expression = grammars.check_arguments(schema, "json_schema", use == "strict-tool")
    return grammars.lark(f"start: {arguments_json(json.loads(expression.removeprefix('%json ')))}")


def cause(error: InputError) -> str:
    text = re.sub(r"^json_schema at \S*?([^/\s]*) ", r"\1 ", str(error))
    return re.sub(r"^\S+ cannot be used: |[\"'].*|(?<=format):.*", "", text)[:70]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a GGUF file, of which only the tokenizer is read")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--use", choices=("format", "strict-tool", "tool"), default="format")
    parser.add_argument("--samples", type=int, default=3, help="random texts for each schema")
    parser.add_argument("--verbose", action="store_true", help="print each refusal")
    args = parser.parse_args()
    grammars = Grammars(vocabulary_of(args.model))
    counts, causes = Counter(), Counter()
    for path in sorted(args.folder.glob("*.json")):
        case = json.loads(path.read_text(encoding="utf-8"))
        if args.use != "format" and not (
            isinstance(case["schema"], dict) and case["schema"].get("type") == "object"
        ):
            continue
        counts["schemas"] += 1
        try:
            grammar = compiled(grammars, case["schema"], args.use)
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
        for text in filter(None, (random_text(grammar, Random(seed), 2000) for seed in range(args.samples))):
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
