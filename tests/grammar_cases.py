"""Seeded constraints with validators that owe nothing to llguidance.

Every case has a longest match, so even a model with random weights ends within MAX_TOKENS.
"""

import json
import random
import re
from typing import NamedTuple

import jsonschema

MAX_TOKENS = 1200
KINDS = ("json_schema", "regex", "json_schema", "gbnf", "choices", "json_schema", "regex", "lark")

_KEYS = ["name", "id", "the end", "tags", "größe", 'a"b', "water", "x/y", "number", "😀"]
_WORDS = [
    "yes",
    "no",
    "Hello world",
    "the fox",
    "é",
    "歪",
    "😀",
    "a.b",
    '"q"',
    "1/2",
    "<|im_end|>",
    "x\\y",
    "\n",
]
_SETS = ["a-f", "0-9", "A-Z", "a-z ", "а-я", "xyz0-3", "一-十"]  # noqa: RUF001


class Case(NamedTuple):
    kind: str
    options: dict  # one constraint, as keyword arguments of Runner
    pattern: str | None = None  # what Python's `re` must match, unless there is a schema

    def check(self, text: str) -> None:
        """Raises unless `text` satisfies the constraint."""
        if self.pattern is not None:
            assert re.fullmatch(self.pattern, text), (text, self.options)
        else:
            schema = self.options["json_schema"]
            jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def cases(count: int = 200, seed: int = 0) -> list[Case]:
    """`count` different cases."""
    rng, found = random.Random(seed), []
    while len(found) < count:
        if (case := _case(KINDS[len(found) % len(KINDS)], rng)) not in found:
            found.append(case)
    return found


def _case(kind, rng) -> Case:
    if kind == "json_schema":
        definitions = {}
        schema = _object(rng, 1, definitions) if rng.random() < 0.8 else _schema(rng, 1, definitions)
        return Case(kind, {kind: {**schema, "$defs": definitions} if definitions else schema})
    if kind == "choices":
        choices = rng.sample([*_WORDS, "Hello", "the"], rng.randint(1, 6))
        return Case(kind, {kind: choices}, "|".join(map(re.escape, choices)))
    rules = []
    parts = [_expression(rng, 2, rules) for _ in range(rng.randint(2, 3))]
    if kind == "lark":  # its lexemes are greedy, so a sign that none contains keeps them apart
        escaped = [pattern.replace("/", r"\/") for pattern, _ in parts]
        lexemes = [f"PART{number}: /{pattern}/" for number, pattern in enumerate(escaped)]
        items = ' ";" '.join(f"PART{number}" for number in range(len(parts)))
        text = "\n".join(['start: "<" row ("|" row)? ">"', f"row: {items}", *lexemes])
        row = ";".join(f"(?:{pattern})" for pattern, _ in parts)
        return Case(kind, {"grammar": text}, rf"<{row}(?:\|{row})?>")
    pattern = "".join(pattern for pattern, _ in parts)
    if kind == "regex":
        return Case(kind, {kind: rng.choice(["{}", "^{}$"]).format(pattern)}, pattern)
    if rng.random() < 0.5:  # recursion anywhere changes how the whole grammar is translated
        rules.append('nested ::= "(" nested? ")"')
    return Case(kind, {"grammar": "\n".join([f"root ::= {' '.join(g for _, g in parts)}", *rules])}, pattern)


def _expression(rng, depth, rules) -> tuple[str, str]:
    """One language as a regular expression and as GBNF, which may add to `rules`."""
    shape = rng.choice(["word", "set", "either", "sequence", "repeat"][: 5 if depth else 2])
    if shape == "word":
        word = rng.choice(_WORDS)
        return re.escape(word).replace("\\\n", "\\n"), json.dumps(word, ensure_ascii=False)
    if shape == "set":
        return (f"[{rng.choice(_SETS)}]{{1,{rng.randint(1, 4)}}}",) * 2
    (left, left_rule), (right, right_rule) = (_expression(rng, depth - 1, rules) for _ in range(2))
    if shape == "either":
        rules.append(f"rule-{len(rules)} ::= {left_rule} | {right_rule}  # either")
        return f"(?:{left}|{right})", f"rule-{len(rules) - 1}"
    if shape == "sequence":
        return left + right, f"{left_rule} {right_rule}"
    times = rng.choice(["?", "{2}", "{0,2}"])
    return f"(?:{left}){times}{right}", f"({left_rule}){times} {right_rule}"


def _object(rng, depth, definitions) -> dict:
    keys = rng.sample(_KEYS, rng.randint(1, 3))
    properties = {key: _schema(rng, depth, definitions) for key in keys}
    required = [key for key in keys if rng.random() < 0.8]
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


def _schema(rng, depth, definitions) -> dict:
    low = rng.randint(-50, 50)
    if not depth or rng.random() < 0.55:
        return rng.choice(
            [
                {"type": "string", "minLength": rng.randint(0, 2), "maxLength": rng.randint(2, 6)},
                {"type": "string", "pattern": f"^[{rng.choice(_SETS)}]{{2,4}}-\\d$"},
                {"type": "string", "format": rng.choice(["date", "ipv4"]), "description": "ignored"},
                {"type": "integer", "minimum": low, "exclusiveMaximum": low + rng.randint(1, 500)},
                {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": rng.randint(2, 9)},
                {"type": ["boolean", "null"]},
                {"enum": rng.sample([*_WORDS, 7, None, True], 3)},
                {"const": rng.choice([*_WORDS, [1, "a"], {"k": False}])},
            ]
        )
    shape, inner = rng.randrange(5), _schema(rng, depth - 1, definitions)
    if shape == 0:
        return {"type": "array", "items": inner, "minItems": rng.randint(0, 1), "maxItems": rng.randint(1, 3)}
    if shape == 1:
        return {"type": "array", "prefixItems": [inner, {"type": "boolean"}], "minItems": 2, "items": False}
    if shape == 2:
        return {"anyOf": [inner, {"type": "null"}]}
    if shape == 3:
        definitions[name := f"part{len(definitions)}"] = inner
        return {"$ref": f"#/$defs/{name}"}
    return _object(rng, depth - 1, definitions)
