import json
import stat

import pytest
from fuzzing import fuzz, mutate_bytes, mutate_json
from systems import WINDOWS

from localspec.cli import chat_files
from localspec.cli.chat_files import Saved, load_chat, save_chat
from localspec.errors import InputError, StorageError

CHAT = Saved(
    "m",
    {"temperature": 0.5},
    [
        {"role": "user", "content": "Un café, s'il vous plaît\nmerci"},
        {"role": "assistant", "content": "Voilà"},
    ],
)


@pytest.fixture
def path(tmp_path):
    save_chat(tmp_path / "chat.json", CHAT)
    return tmp_path / "chat.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_chat_reads_as_people_save_it_again(path, encoding):
    text = path.read_text("utf-8").replace("\n", "\r\n\r\n")
    for word in ('"user"', '"role"', '"messages"', '"temperature"'):
        text = text.replace(word, word.title())
    path.write_bytes(text.encode(encoding))
    assert load_chat(path) == CHAT


def test_a_chat_is_private_and_a_failed_save_keeps_the_old_one(path, monkeypatch):
    def fail(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(StorageError, match="No space"):
        save_chat(path, CHAT._replace(messages=[]))
    assert load_chat(path) == CHAT and list(path.parent.iterdir()) == [path]
    assert WINDOWS or stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("my notes", "not valid JSON"),
        ("[]", "no `version`"),
        ('{"version": 2, "messages": []}', "reads version 1, not 2"),
        ('{"version": 1}', "not a saved chat"),
        ('{"version": 1, "messages": [{"role": "king", "content": ""}]}', "message 1"),
        pytest.param(" " * 2**24 + "{}", "16 MiB", id="large"),
    ],
)
def test_another_file_is_neither_loaded_nor_replaced(path, content, message):
    path.write_text(content)
    with pytest.raises(InputError, match=message):
        load_chat(path)
    with pytest.raises(InputError, match="Choose another name"):
        save_chat(path, CHAT)
    assert path.read_text() == content


def test_history_keeps_the_latest_short_entries(monkeypatch):
    monkeypatch.setattr(chat_files, "HISTORY_ENTRIES", 2)
    for entry in ("a", "b\nc", "x" * 5001, "\udc80"):
        chat_files.add_to_history(entry)
    assert chat_files.read_history() == ["b\nc", "\udc80"]


def test_fuzz_saved_chat(path):
    data = path.read_bytes()

    def case(rng):
        changed = json.dumps(mutate_json(rng, json.loads(data), ["system", "role", "content"])).encode()
        path.write_bytes(mutate_bytes(rng, data) if rng.random() < 0.3 else changed)
        chat = load_chat(path)
        assert all(isinstance(message["content"], str) for message in chat.messages)

    fuzz(case, 60, allowed=(InputError,))
