"""The public surface of the installed localspec, found by using it as a program would.

A surface maps each owner, such as a function, a command or a route, to its facts. A later version may add
owners and facts, but no fact that starts with "requires" to an owner that was there.
"""

import copy
import dataclasses
import http.client
import inspect
import json
import os
import re
import subprocess
import typing
from contextlib import closing, contextmanager
from pathlib import Path

import released_probes as probes
import yaml
from released_support import COMMAND, DRAFT, RECORDED, TARGET, command, printed
from systems import OWN_CONSOLE, STOPPED, ask_to_stop

import localspec
from localspec.bench import plots

HELLO = [{"role": "user", "content": "Hello"}]
_WORD = 354  # the token " quick"
_PROTOCOLS = "__enter__ __exit__ __aenter__ __aexit__ __iter__ __next__ __aiter__ __anext__"
# The keys of these objects are data, such as tokens, tensor types and thread counts.
_DATA = {"kernels", "pass_seconds", "speedups"}


def broken(released, now):
    """What a program written for `released` could not rely on `now`."""
    found = [f"{owner} is gone" for owner in released if owner not in now]
    for owner in released.keys() & now.keys():
        old, new = set(released[owner]), set(now[owner])
        found += [f"{owner} lost: {fact}" for fact in old - new if not fact.startswith("requires")]
        found += [f"{owner} now {fact}" for fact in new - old if fact.startswith("requires")]
    return sorted(found)


def signature_facts(function):
    facts = ["is awaited" if inspect.iscoroutinefunction(function) else "is called"]
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, p in enumerate(parameters):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            continue  # `keywords` probes what these take
        if p.kind != p.KEYWORD_ONLY:
            facts.append(f"argument {place} is {p.name}")
        if p.kind != p.POSITIONAL_ONLY:
            facts.append(f"keyword {p.name}")
        if p.default is p.empty:
            facts.append(f"requires {p.name}")
        elif isinstance(p.default, str | bytes | int | float | tuple | None):
            facts.append(f"{p.name} defaults to {p.default!r}")
    return facts


def class_facts(name, kind):
    if issubclass(kind, BaseException):
        return {name: [f"is a {base.__name__}" for base in kind.__mro__[1:-2]]}
    found = {name: [f"has {method}" for method in _PROTOCOLS.split() if hasattr(kind, method)]}
    if dataclasses.is_dataclass(kind):
        found[name] += [f"has {field.name}" for field in dataclasses.fields(kind)]
    if name.endswith("Runner"):  # which makes the rest
        found[f"{name}()"] = signature_facts(kind)
    for member in (m for m in dir(kind) if not m.startswith("_")):
        if callable(value := getattr(kind, member)):
            found[f"{name}.{member}()"] = signature_facts(value)
        else:
            found[name].append(f"has {member}")
    return found


def library():
    found = {
        f"plots.{name}()": signature_facts(getattr(plots, name)) for name in ("plot_bench", "plot_sweep")
    }
    for name in localspec.__all__:
        if inspect.isclass(value := getattr(localspec, name)):
            found |= class_facts(name, value)
    reasons = typing.get_args(typing.get_type_hints(localspec.Result)["finish_reason"])
    return found | {"localspec": localspec.__all__, "Result.finish_reason": list(reasons)}


def help_facts(text):
    """The arguments and flags in a command's help. A flag that takes a value ends with `=`."""
    facts, section, place = [], "", 0
    for line in text.splitlines():
        section = line if line[:1].strip() else section
        if section not in ("Options:", "Arguments:", "Commands:") or line == section or not line.strip():
            continue
        if re.match(r"  \S", line):
            words = re.split(r"  +", line.strip())[0].replace(",", " ").replace(" / ", " ").split()
            if section == "Options:":
                names = [word + "=" * (words[-1][0] != "-") for word in words if word[0] == "-"]
            elif section == "Arguments:":
                names, place = [f"argument {place} is {words[0].strip('[].{}')}"], place + 1
            else:
                names = words[:1]
            facts += names
        if "[required]" in line:
            facts.append(f"requires {names[-1]}")
    return facts


def flags():
    root = help_facts(command("--help").stdout)
    names = [name for name in root if name[0] != "-"]
    pages = {name: command(name, "--help").stdout for name in names}
    pages |= {name: command(name, "--help-all").stdout for name in names if "--help-all" in pages[name]}
    return {"localspec": root} | {name: help_facts(page) for name, page in pages.items()}


def shape(value, path=""):
    """Each key's path in JSON data, and the type of each value that is not null."""
    if isinstance(value, dict):
        if path.rpartition(".")[2] in _DATA or path.endswith("logprobs.top_logprobs[]"):
            return set()
        paths = {f"{path}.{key}".lstrip("."): item for key, item in value.items()}
        return set(paths).union(*(shape(item, inner) for inner, item in paths.items()))
    if isinstance(value, list):
        return set().union(*(shape(item, f"{path}[]") for item in value))
    kind = {bool: "boolean", int: "number", float: "number", str: "text"}.get(type(value))
    return {f"{path} is {kind}"} if kind else set()


def outputs():
    """The keys that `--json` prints."""
    Path("prompts.txt").write_text("Hello world\n")
    Path("replies.txt").write_text("Hello world, the quick brown fox jumps over the lazy dog.\n" * 400)
    pair = ("-m", TARGET, "-d", DRAFT, "--threads", 1)
    brief = (*pair, "--max-tokens", 4, "--temperature", 0, "--logit-bias", "1=-100", "--logit-bias", "3=-100")
    timed = ("--prompts", "prompts.txt", "--repeats", 1)
    calls = {
        "run": ("run", "Hello", *brief, "--top-logprobs", 1),
        "run, thinking": ("run", "Hello", *brief, "--enable-thinking", "--logit-bias", f"{_WORD}=100"),
        "check": ("check", *pair[:4]),
        "show": ("show", *pair),
        "show, a head": ("show", *pair[:3], RECORDED / "inputs" / "medusa", "--threads", 1),
        "show, an absent model": ("show", "smollm2_1_7b"),
        "list": ("list",),
        "verify": ("verify", "Hello", *brief[:-4], "--no-adaptive"),
        "bench": ("bench", *brief[:-4], *timed, "--modes", "plain,draft_model", "--no-adaptive"),
        "bench --passes": ("bench", "--passes", *pair[:2], "--rows", 1, "--cached", 4, "--repeats", 1),
        "sweep": ("sweep", *brief[:-4], *timed, "--lengths", 1),
        "trim": ("trim", "-d", DRAFT, "--data", "replies.txt", "-o", "kept.vocab", "--threads", 1),
        "tune": ("tune", *pair, "--budget", 0.001),
    }
    found = {name: shape(printed(*arguments)) for name, arguments in calls.items()}
    found["sweep"] = {fact for fact in found["sweep"] if not re.match("best[. ]", fact)}  # a race decides
    with localspec.Runner(TARGET, n_threads=1, speculative_config={"model": DRAFT}) as runner:
        return found | {"Runner.describe()": shape(runner.describe())}


def _with(document, path, value):
    document = place = copy.deepcopy(document)
    *parents, last = path.strip(".").split(".")
    for parent in parents:
        place = place.setdefault(parent, {})
    place[last] = value
    return document


def _probe(values, works):
    """Each key that takes its value. One that is "checked" also refuses nonsense, so it is not ignored."""
    taken = [key for key, value in values.items() if works(key, value)]
    return taken + [f"{key} is checked" for key in taken if not works(key, [[{"?": []}]])]


def _passes(function, *arguments, **keywords):
    try:
        made = function(*arguments, **keywords)
    except localspec.InputError:
        return False
    if isinstance(made, localspec.Runner):
        made.close()
    return True


def keywords():
    """The keys of Python calls and of YAML files."""
    Path("grammar.gbnf").write_text(probes.SAMPLING["grammar"])
    small = {"n_threads": 1, "context_length": 256}

    def load(**given):
        return _passes(localspec.Runner, TARGET, **small | given)

    def load_yaml(path, value):
        base = {"models": {"lead": {"path": str(TARGET), **small}}}
        base["inference"] = {"speculative": {"enabled": True}}
        Path("settings.yaml").write_text(yaml.safe_dump(_with(base, path, value)))
        return _passes(localspec.Runner.from_config, "settings.yaml")

    found = {
        "Runner()": _probe(probes.RUNNER, lambda key, value: load(**{key: value})),
        "speculative_config": _probe(
            probes.SPECULATIVE, lambda key, value: load(speculative_config=_with({}, key, value))
        ),
    }
    heads = {name: RECORDED / "inputs" / name for name in ("medusa", "mlp_speculator", "eagle", "eagle3")}
    drafts = dict.fromkeys(("auto", "none", "ngram", "suffix", "recycle")) | heads
    drafts |= dict.fromkeys(("draft_model", "universal"), DRAFT)
    found["method"] = [
        m for m, draft in drafts.items() if load(speculative_config={"method": m, "model": draft})
    ]
    with localspec.Runner(TARGET, n_threads=1) as runner:
        found["chat()"] = _probe(
            probes.REQUEST, lambda key, value: _passes(runner.chat, HELLO, **{"max_tokens": 1, key: value})
        )
    for section, values in probes.YAML.items():
        found[f"YAML {section}".strip()] = _probe(values, lambda k, v, at=section: load_yaml(f"{at}.{k}", v))
    return found


@contextmanager
def served(*arguments, **variables):
    """A process of `localspec serve`, and a function that sends it a request."""
    line = [*COMMAND, "serve", "-m", str(TARGET), "--threads", "1", "--port", "0", *map(str, arguments)]
    with subprocess.Popen(
        line, env=os.environ | variables, stderr=subprocess.PIPE, text=True, **OWN_CONSOLE
    ) as process:

        def ask(path, body=None, **headers):
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                data = body and json.dumps(body)
                headers["Content-Type"] = "application/json"
                connection.request("POST" if body else "GET", path, data, headers)
                response = connection.getresponse()
                return response.status, response.read().decode()

        try:
            ports = (re.search(r"http://127\.0\.0\.1:(\d+)", notice) for notice in process.stderr)
            port = int(next(filter(None, ports))[1])
            yield process, ask
        finally:
            process.kill()


def _answer_facts(status, text):
    if text.startswith("data:"):
        events = re.findall(r"^data: (.*)", text, re.MULTILINE)
        return {f"status {status}", f"ends with {events.pop()}"} | shape([json.loads(e) for e in events])
    return {f"status {status}"} | shape(json.loads(text))


def server():
    """Routes, the fields of requests and responses, and metrics."""
    chat, legacy = probes.BODIES
    needed = {chat: {"messages": HELLO}, legacy: {"prompt": "Hello"}}
    found = {}
    with served("-d", TARGET, "--method", "draft_model", "--no-adaptive") as (process, ask):
        for path in ("/health", "/v1/models", "/v1/models/target", "/v1/models/absent", chat):
            found[f"GET {path}"] = _answer_facts(*ask(path))
        for path, values in probes.BODIES.items():

            def works(key, value, path=path):
                limit = {} if key in ("max_completion_tokens", "n_predict") else {"max_tokens": 1}
                streamed = {"stream": True} if key.startswith("stream_options") else {}
                return ask(path, _with(needed[path] | limit | streamed, key, value))[0] == 200

            found[f"fields of {path}"] = _probe(values, works)
            body = needed[path] | {"regex": "[xq]{6}", "temperature": 0, "prediction": values["prediction"]}
            body |= {"logprobs": True, "top_logprobs": 1} if path == chat else {"logprobs": 1}
            streamed = {"stream": True, "stream_options": {"include_usage": True}}
            found[f"POST {path}"] = _answer_facts(*ask(path, body))
            found[f"POST {path}, streamed"] = _answer_facts(*ask(path, body | streamed))
            found[f"POST {path}, refused"] = _answer_facts(*ask(path, body | {"top_p": 7}))
        closed = {"type": "object", "properties": {}, "additionalProperties": False}
        tools = [{"type": "function", "function": {"name": "now", "parameters": closed}}]
        body = needed[chat] | {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        for name, stream in (("a tool call", False), ("a streamed tool call", True)):
            facts = _answer_facts(*ask(chat, body | {"stream": stream, "temperature": 0, "max_tokens": 200}))
            found[name] = {fact for fact in facts if "tool_calls" in fact}
        body = needed[chat] | {"enable_thinking": True, "max_tokens": 4, "logit_bias": {_WORD: 100}}
        for name, stream in (("reasoning", False), ("streamed reasoning", True)):
            facts = _answer_facts(*ask(chat, body | {"stream": stream}))
            found[name] = {fact for fact in facts if "reasoning" in fact}
        for path, body in probes.OTHER_BODIES.items():
            found[f"POST {path}"] = _answer_facts(*ask(path, body))
        metrics = ask("/metrics")[1]
        found["metrics"] = {f"{n} is a {kind}" for n, kind in re.findall(r"# TYPE (\w+) (\w+)", metrics)} | {
            f"{name} by {label}"
            for name, labels in re.findall(r"^(\w+)\{(.*)\}", metrics, re.MULTILINE)
            for label in re.findall(r'(\w+)="', labels)
        }
        ask_to_stop(process)
        found["SIGTERM"] = [f"exits with {process.wait() - STOPPED}"]
    return found


AREAS = {area.__name__: area for area in (library, flags, outputs, keywords, server)}
