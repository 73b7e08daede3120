"""A chat: its conversation, and the commands that start with a slash."""

import re
import shlex
import sys
import textwrap
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from localspec.cli import terminal
from localspec.cli.answer import Messages, statistics_line
from localspec.cli.attachments import read_attachment, with_attachments
from localspec.cli.chat_files import Saved, load_chat, save_chat
from localspec.cli.progress import Progress
from localspec.errors import (
    ConfigError,
    InputError,
    LocalSpecError,
    PromptError,
    StorageError,
    brief,
    did_you_mean,
)
from localspec.runner import Runner
from localspec.session.fetching import fetched
from localspec.session.plan import Plan
from localspec.storage import expanded

if TYPE_CHECKING:
    from localspec.config.options import RequestOptions
    from localspec.decode.result import Result


COMMANDS = {  # each is a method of `Chat`, and has its arguments and its help here
    "/system": ("[TEXT]", "Show or set the system message; none removes it."),
    "/set": ("[NAME VALUE]", "Show the options, or set one, as in /set temperature 0."),
    "/file": ("FILE", "Add a text file to the next message."),
    "/model": ("[MODEL]", "Show the model, or go on with another."),
    "/retry": ("", "Answer the last message again."),
    "/stats": ("", "Show the speed, the drafts and how full the context is."),
    "/save": ("FILE", "Save the conversation and its options."),
    "/load": ("FILE", "Go on with a saved conversation."),
    "/clear": ("", "Forget the conversation."),
    "/help": ("", "Show this."),
    "/exit": ("", "Leave, as Ctrl-D does."),
}
OPTIONS = (
    "temperature", "top_k", "top_p", "min_p", "seed", "max_tokens", "repeat_penalty", "frequency_penalty",
    "presence_penalty", "stop", "enable_thinking", "reasoning_effort", "reasoning_budget", "repeat_last_n",
)  # fmt: skip
_ALIASES = {"quit": "exit", "bye": "exit", "?": "help"}
_COMMAND = re.compile(r"/(\w[\w-]*|\?)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)


class Chat:
    """One conversation. `plan_for` gives another model's plan, and `answer` is `print_answer`."""

    def __init__(
        self,
        plan: Plan,
        plan_for: Callable[[str], Plan],
        answer: Callable[..., "Result"],
        attached: list[str],
    ) -> None:
        self._plan_for, self._answer, self._attached = plan_for, answer, attached
        self._changed: dict[str, Any] = {}  # the options that the user has set, which outlast a model
        self._results: list[Result] = []
        self._over = False
        self._begin([])
        self._open(plan)

    def _open(self, plan: Plan) -> None:
        self._runner, self._plan = Runner.from_plan(plan, progress=Progress()), plan
        self._target, self._initial = self._runner.describe()["target"], self._runner._loaded.defaults.options
        self._options = self._initial.merged(**self._changed)

    def close(self) -> None:
        self._runner.close()

    def _begin(self, messages: Messages) -> None:
        self._messages = messages
        self._start = 0  # the model no longer sees the messages before this one
        self._used: int | None = None if messages else 0  # tokens; only a reply counts them
        last = max((index for index, each in enumerate(messages) if each["role"] == "user"), default=-1)
        self._asked = messages[: last + 1]  # what /retry answers

    def run(self, keep_history: bool) -> None:
        """Read messages until the user leaves."""
        read = _read_plainly
        if terminal.can_draw():
            from localspec.cli.editor import Editor

            read = Editor({name: help for name, (_, help) in COMMANDS.items()}, OPTIONS, keep_history).read
        terminal.note(f"Chatting with {self._target['name']}. /help lists the commands, and Ctrl-D leaves.")
        while not self._over:
            try:
                self._take(read())
            except EOFError:
                return
            except (InputError, StorageError, OSError) as error:
                if isinstance(error, OSError) and not error.filename:  # stdout's, not a command's
                    raise
                terminal.note(f"error: {error}")

    def _take(self, typed: str) -> None:
        if found := _COMMAND.fullmatch(typed.strip()):
            word, argument = found[1].lower(), found[2] or ""
            name = _ALIASES.get(word, word)
            if f"/{name}" in COMMANDS:
                takes_argument = bool(COMMANDS[f"/{name}"][0])
                if argument and not takes_argument:
                    raise ConfigError(f"/{word} takes nothing after it.")
                getattr(self, f"_{name}")(*[argument] * takes_argument)
                return
            hint = did_you_mean(f"/{word}", COMMANDS, 0.78) or " /help lists them."
            raise ConfigError(
                f"Unknown command /{word[:40]}.{hint} To send it as a message, put it in quotes."
            )
        if typed.strip():  # pasted code keeps the indent of its first line
            message = typed.strip("\n").rstrip() if "\n" in typed.strip() else typed.strip()
            content, self._attached = with_attachments(self._attached, message), []
            self._reply([*self._messages, {"role": "user", "content": content}])

    def _reply(self, asked: Messages) -> None:
        """Answer `asked`, less as many early turns as must go for it to fit. Only a reply makes it count."""
        self._asked = asked
        options = {name: getattr(self._options, name) for name in ("system", *OPTIONS)}
        seen, shown = self._runner.fit(asked[self._start :], **options), list[str]()
        start = len(asked) - len(seen)
        try:
            with terminal.without_echo():
                result = self._answer(self._runner, seen, options=options, shown=shown)
        except KeyboardInterrupt:
            terminal.note("Stopped. /retry answers again, and Ctrl-C again leaves.")
            if not (text := "".join(shown)).strip():
                return
            self._used = None
        else:
            text, self._used = result.text, result.stats.prompt_tokens + result.stats.completion_tokens
            self._results.append(result)
        if start > self._start:
            terminal.note(f"notice: The context is full, so the oldest {start} messages are forgotten.")
        self._messages, self._start = [*asked, {"role": "assistant", "content": text}], start

    def _file(self, argument: str) -> None:
        path = _path("/file", argument, "notes.txt")
        text, context = read_attachment(path), self._target["settings"]["context_length"]
        content = with_attachments(self._attached, text)
        if (tokens := self._runner.count_tokens([{"role": "user", "content": content}])) >= context:
            raise PromptError(f"{path} would make {tokens} tokens, too many for a context of {context}.")
        self._attached.append(text)
        terminal.note(f"{path.name} goes with your next message ({tokens} tokens so far).")

    def _model(self, name: str) -> None:
        if name:
            before = self._plan
            try:
                plan = fetched(self._plan_for(name.strip("\"'")), Progress())
                if plan.embeds:
                    raise ConfigError(f"{name} cannot chat: it embeds or reranks.")
                self.close()  # two may not fit in memory
                self._start, self._used = 0, None
                try:
                    self._open(plan)
                except (LocalSpecError, KeyboardInterrupt):
                    self._open(before)
                    raise
            except (LocalSpecError, KeyboardInterrupt) as error:
                terminal.note(f"error: {str(error) or 'Stopped.'}")
        terminal.note(f"Chatting with {self._target['name']}.")

    def _retry(self) -> None:
        if not self._asked:
            raise PromptError("There is no message to answer again.")
        if not self._options.temperature or self._options.seed is not None:
            terminal.note("notice: With temperature 0 or a seed, the same options give the same answer.")
        self._reply(self._asked)

    def _system(self, text: str) -> None:
        if text:
            self._change("system", text)
        terminal.note(f"system: {self._options.system or 'none'}")

    def _set(self, argument: str) -> None:
        words = re.split(r"\s*=\s*|\s+", argument.removeprefix("parameter "), maxsplit=1)  # Ollama's word
        name, value = words[0].lower().lstrip("-").replace("-", "_"), "".join(words[1:])
        if name == "system":
            self._system(value)
            return
        if argument:
            _require_option(name)
        if value:
            self._change(name, value)
        for each in [name] if argument else OPTIONS:
            now = getattr(self._options, each)
            terminal.note(f"{each}: {'none' if now in (None, ()) else list(now) if each == 'stop' else now}")

    def _change(self, name: str, text: str) -> None:
        value: Any = text
        if text.lower() == "default":
            value = getattr(self._initial, name)
        elif text.lower() == "none" and name != "reasoning_effort":  # which has a level of that name
            value = None
        elif name == "stop":
            try:
                value = shlex.split(text)
            except ValueError:
                raise ConfigError("stop has an unclosed quote or a final backslash.") from None
        self._options = self._options.merged(**{name: value})
        self._changed[name] = value
        if text.lower() == "default":
            del self._changed[name]

    def _stats(self) -> None:
        used = "not counted until the next reply" if self._used is None else self._used
        terminal.note(f"Model: {self._target['name']}")
        terminal.note(f"Messages: {len(self._messages)}, of which {self._start} no longer fit")
        terminal.note(f"Context: {used} (room for {self._target['settings']['context_length']} tokens)")
        if self._results:
            terminal.note(f"Last reply: {statistics_line(self._results[-1].to_dict())}")
            terminal.note(f"All replies: {_totals(self._results)}")

    def _save(self, argument: str) -> None:
        path, system = _path("/save", argument), self._options.system
        messages = [{"role": "system", "content": system}] if system is not None else []
        options = {name: getattr(self._options, name) for name in OPTIONS}
        save_chat(path, Saved(self._target["name"], options, messages + self._messages))
        terminal.note(f"Saved {len(self._messages)} messages to {path}.")

    def _load(self, argument: str) -> None:
        path = _path("/load", argument)
        model, options, messages = load_chat(path)
        system = messages.pop(0)["content"] if messages and messages[0]["role"] == "system" else None
        self._options = _with_saved(self._options, options, system, path)
        self._changed |= {**options, "system": system}
        self._begin(messages)
        other = f", a chat with {model}" if model not in ("", self._target["name"]) else ""
        terminal.note(f"Loaded {len(messages)} messages from {path}{other}.")
        for message in messages[-2:]:
            terminal.aside(f"{message['role']}: {textwrap.shorten(message['content'][:400], 200)}\n")

    def _clear(self) -> None:
        self._begin([])
        self._attached = []
        terminal.note("The conversation is forgotten. The system message and the options stay.")

    def _help(self) -> None:
        for name, (arguments, help) in COMMANDS.items():
            terminal.note(f"{name + ' ' + arguments:<19}{help}")
        keys = " So does Alt-Enter. Tab completes, and Up and Ctrl-R recall." if terminal.can_draw() else ""
        terminal.note(f"Ctrl-C stops a reply. A final \\ continues the line.{keys}")

    def _exit(self) -> None:
        self._over = True


def _require_option(name: str) -> None:
    if name not in OPTIONS:
        hint = did_you_mean(name, OPTIONS) or " /set lists them."
        raise ConfigError(f"Unknown option {brief(name)}.{hint}")


def _with_saved(
    options: "RequestOptions", saved: Mapping[str, Any], system: str | None, path: Path
) -> "RequestOptions":
    try:
        for name in saved:
            _require_option(name)
        return options.merged(**saved, system=system)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _path(command: str, argument: str, example: str = "chat.json") -> Path:
    name = argument.strip("\"'")  # as a terminal quotes a file that is dropped on it
    if not name or re.search("[\0\n]", name):
        raise ConfigError(f"{command} needs one file, as in {command} {example}.")
    return expanded(name)


def _totals(results: list["Result"]) -> str:
    def total(name: str) -> Any:
        return sum(getattr(result.stats, name) for result in results)

    tokens, seconds = total("completion_tokens"), total("decode_seconds")
    speed = f" at {(tokens - len(results)) / seconds:.1f}/s" if tokens > len(results) and seconds else ""
    drafts = f"{total('spec_accept_token_num')} of {total('spec_draft_token_num')} drafted accepted"
    return f"{tokens} tokens{speed} | {drafts}"


def _read_plainly() -> str:
    """The next message, where stdout is no screen to edit on. The prompt stays out of the answers."""
    lines: list[str] = []
    while True:
        print("... " if lines else "> ", end="", file=sys.stderr, flush=True)
        try:
            line = input()
        except EOFError:
            terminal.note("")
            raise
        except UnicodeDecodeError:
            terminal.note("error: That line is not valid text in the terminal's encoding.")
            continue
        if not line.endswith("\\"):
            return "\n".join([*lines, line])
        lines.append(line[:-1])
