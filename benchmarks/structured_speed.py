"""Measures JSON extraction under a schema: localspec beside stock llama-cpp-python with its own grammar.

python benchmarks/structured_speed.py MODEL [--draft DRAFT] [--repeats 3] [--texts 6] [--threads N]

Both get the same file, knobs, prompt tokens and schema, and decode greedily, taking turns text by text. Each
repeat starts with drafters that have learned nothing, and each request with an empty prompt cache.
The texts are model-written.
"""

import argparse
import json
import statistics
import time
from contextlib import closing
from functools import partial
from typing import NamedTuple

import jsonschema
from llama_cpp import LlamaGrammar

from localspec.bench.modes import Ours
from localspec.config import build
from localspec.engine.isolation.engine_thread import on_engine_thread
from localspec.engine.llama.stock import StockLlama
from localspec.session.loading import load
from localspec.session.plan import Plan

MAX_TOKENS = 300
TEXT, WHOLE, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}


def record(**fields):
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def several(item):
    return {"type": "array", "items": item, "maxItems": 6}


ORDER = record(
    order_id=TEXT,
    customer=TEXT,
    items=several(record(product=TEXT, quantity=WHOLE, unit_price=NUMBER)),
    shipping={"enum": ["standard", "express", "pickup"]},
)
EVENT = record(
    title=TEXT, date=TEXT, start_time=TEXT, venue=TEXT, topics=several(TEXT), free={"type": "boolean"}
)
TICKET = record(
    product=TEXT,
    version=TEXT,
    problem=TEXT,
    severity={"enum": ["low", "medium", "high"]},
    steps=several(TEXT),
)
TASKS = [
    (
        ORDER,
        "Order A-20417 came in from Harbour Street Bakery this morning. They want 12 bags of rye flour at "
        "18.50 each, 4 tins of dark treacle at 6.25 and 2 proofing baskets at 14.00, sent by express.",
    ),
    (
        EVENT,
        "The Spring Repair Fair is back on 12 April 2025 at the Old Tram Depot. Doors open at 10:30 and "
        "entry is free. Volunteers will cover bicycle maintenance, mending clothes and small electronics.",
    ),
    (
        TICKET,
        "Since updating PhotoShelf to 4.2.1 the app crashes when exporting an album. To see it, open any "
        "album, select all photos, and choose Export as PDF. Our office cannot work, so this is urgent.",
    ),
    (
        ORDER,
        "hi, northside climbing club here, ref 7731. could we get three 60 m ropes (149.90 apiece) and ten "
        "chalk bags at 11? no need to post them, someone will collect on friday",
    ),
    (
        EVENT,
        "Tickets (15 euros) are now on sale for A Night Under the Planets, held at Hilltop Observatory on "
        "3 October 2025 from 20:00. Expect talks on the rings of Saturn and on choosing a first telescope.",
    ),
    (
        TICKET,
        "Minor thing in LedgerLite 2.9: the totals row overlaps the footer in print preview. I switched to "
        "landscape, added more than forty rows and pressed Preview. The printed page itself is fine.",
    ),
]


class Run(NamedTuple):
    tokens: list[int]
    decode_seconds: float  # from the first token to the last
    seconds: float  # the whole request, with compiling the schema and reading the prompt
    digest: str | None = None
    passes: int | None = None


def request_for(loaded, schema, text):
    prompt = f"{text}\n\nExtract the details as JSON with the keys {', '.join(schema['properties'])}."
    options = loaded.settings.request.merged(json_schema=schema, temperature=0, max_tokens=MAX_TOKENS)
    return loaded.request([{"role": "user", "content": prompt}], options)


def run_ours(loaded, mode, repeat, task):
    mode.prepare(repeat, cold=True)
    started = time.perf_counter()
    sample = mode.run(request_for(loaded, *task))
    return Run(
        sample.tokens, sample.decode_seconds, time.perf_counter() - started, sample.digest, sample.passes
    )


def run_stock(loaded, stock, task):
    prompt = request_for(loaded, *task).tokens
    stock.forget()
    started = time.perf_counter()
    grammar = LlamaGrammar.from_json_schema(json.dumps(task[0]), verbose=False)
    generate = partial(stock.generate, prompt, MAX_TOKENS, 0, temp=0.0, repeat_penalty=1.0, grammar=grammar)
    tokens, times = on_engine_thread(generate)
    return Run(tokens, times[-1] - times[0], time.perf_counter() - started)


def is_valid(loaded, schema, run):
    try:
        jsonschema.validate(json.loads(b"".join(map(loaded.target.vocabulary.piece, run.tokens))), schema)
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def speed(runs):
    return sum(len(run.tokens) - 1 for run in runs) / sum(run.decode_seconds for run in runs)


def seconds(runs):
    return statistics.mean(run.seconds for run in runs)


def spread(values):
    values = list(values)
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def measure(loaded, stock, tasks, repeats):
    """For each side, the runs of each repeat; and one plain run of each task."""
    ours, plain = Ours("auto", loaded, loaded.methods), Ours("plain", loaded, [])
    warm_up = record(colour=TEXT), "The sky is blue."
    run_ours(loaded, plain, 0, warm_up)
    run_stock(loaded, stock, warm_up)
    found = {"auto": [[] for _ in range(repeats)], "stock": [[] for _ in range(repeats)]}
    for repeat in range(repeats):
        sides = [
            ("auto", partial(run_ours, loaded, ours, repeat)),
            ("stock", partial(run_stock, loaded, stock)),
        ]
        for number, task in enumerate(tasks):
            for name, run in sides[:: -1 if (repeat + number) % 2 else 1]:
                found[name][repeat].append(run(task))
    return {**found, "plain": [[run_ours(loaded, plain, 0, task) for task in tasks]]}


def report(loaded, tasks, found):
    print(f"{loaded.target.path.name}, {loaded.target.knobs.n_threads} threads, {', '.join(loaded.methods)}")
    print("Medians of the repeats, with their range.\n")
    print("| Engine | Decode tokens/s | Seconds a request | Tokens a reply | Valid |\n|---|---|---|---|---|")
    for name, repeats in found.items():
        pairs = [(schema, run) for runs in repeats for (schema, _), run in zip(tasks, runs, strict=True)]
        length = statistics.mean(len(run.tokens) for _, run in pairs)
        valid = f"{sum(is_valid(loaded, *pair) for pair in pairs)} of {len(pairs)}"
        times = f"{spread(map(speed, repeats))} | {spread(map(seconds, repeats))}"
        print(f"| {name} | {times} | {length:.0f} | {valid} |")
    both = list(zip(found["auto"], found["stock"], strict=True))
    print(f"\nDecode speed, auto over stock: {spread(speed(ours) / speed(stock) for ours, stock in both)}")
    print(f"Whole request, stock over auto: {spread(seconds(stock) / seconds(ours) for ours, stock in both)}")
    pairs = [pair for runs in found["auto"] for pair in zip(runs, found["plain"][0], strict=True)]
    equal = sum((ours.tokens, ours.digest) == (plain.tokens, plain.digest) for ours, plain in pairs)
    print(f"Tokens a pass: {sum(len(r.tokens) - 1 for r, _ in pairs) / sum(r.passes for r, _ in pairs):.2f}")
    print(f"Equal to plain in tokens and logits: {equal} of {len(pairs)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--draft", help="a draft model or head, or none; by default the recommended one")
    parser.add_argument("--repeats", type=int, default=3, choices=range(1, 100), metavar="N")
    parser.add_argument("--texts", type=int, default=len(TASKS), choices=range(1, len(TASKS) + 1))
    parser.add_argument("--threads", type=int)
    given = parser.parse_args()
    speculative = {"method": "auto", **({"model": given.draft} if given.draft else {})}
    knobs = {
        "flash_attn": True,
        "context_length": 1024,
        **({"n_threads": given.threads} if given.threads else {}),
    }
    with closing(load(Plan.of(build.from_keywords(given.model, speculative, knobs)))) as loaded:
        make_stock = partial(StockLlama, loaded.target.path, loaded.target.knobs)
        with closing(on_engine_thread(make_stock)) as stock:
            tasks = TASKS[: given.texts]
            report(loaded, tasks, measure(loaded, stock, tasks, given.repeats))


if __name__ == "__main__":
    main()
