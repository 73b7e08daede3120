"""The line editor of a chat. Importing this module imports prompt_toolkit, which is slow."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent

from localspec.cli import chat_files, terminal
from localspec.errors import LocalSpecError


class Editor:
    """Reads messages on a terminal, with history and completion. `commands` has the help of each."""

    def __init__(self, commands: Mapping[str, str], options: Sequence[str], keep_history: bool) -> None:
        self._history = _StoredHistory(keep_history)
        self._session: PromptSession[str] = PromptSession(
            "> ",
            multiline=True,
            prompt_continuation="  ",
            history=self._history,
            completer=_Commands(commands, options),
            complete_while_typing=False,
            reserve_space_for_menu=4,
            enable_suspend=True,
            key_bindings=_keys(),
        )

    def read(self) -> str:
        """The next message. Raises EOFError for Ctrl-D and KeyboardInterrupt for Ctrl-C on an empty line."""
        message = self._session.prompt()
        self._history.keep(message)
        return message


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.text.endswith("\\") and buffer.document.is_cursor_at_the_end:
            buffer.delete_before_cursor()
            buffer.newline(copy_margin=False)
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter", filter=~is_searching)
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    @keys.add("c-c", filter=~is_searching)
    def clear_or_leave(event: KeyPressEvent) -> None:
        if event.current_buffer.text:
            event.current_buffer.text = ""
        else:
            event.app.exit(exception=KeyboardInterrupt)

    return keys


class _Commands(Completer):
    """Completes commands, the options of `/set`, and the files that commands take."""

    def __init__(self, commands: Mapping[str, str], options: Sequence[str]) -> None:
        self._commands, self._options = commands, dict.fromkeys(options, "")

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        command, space, rest = document.text_before_cursor.partition(" ")
        if command in ("/save", "/load", "/file") and space:
            yield from PathCompleter(expanduser=True).get_completions(Document(rest), complete_event)
        elif command.startswith("/") and (not space or command == "/set"):
            typed, known = (rest, self._options) if space else (command, self._commands)
            for name in known:
                if name.startswith(typed):
                    yield Completion(name, -len(typed), display_meta=known[name])


class _StoredHistory(InMemoryHistory):
    """The history in the data folder. A file that cannot be used is left alone, and the chat goes on."""

    def __init__(self, stored: bool) -> None:
        self._stored, earlier = stored, []
        with self._or_notice():
            earlier = chat_files.read_history() if stored else []
        super().__init__(earlier)

    def keep(self, message: str) -> None:
        """Call it after the editor has left the screen, where a notice would be drawn over."""
        if self._stored and message.strip() and not message.startswith(" "):
            with self._or_notice():
                chat_files.add_to_history(message)

    @contextmanager
    def _or_notice(self) -> Iterator[None]:
        try:
            yield
        except (LocalSpecError, OSError) as error:
            self._stored = False
            terminal.note(f"notice: This chat keeps no history. {error}")
