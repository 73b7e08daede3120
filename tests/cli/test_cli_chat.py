"""The chat, through a real pseudo-terminal."""

import json
import stat

import pytest
from command_line import COMMAND, json_of
from screen import Screen

from localspec import Runner

pytestmark = pytest.mark.slow

PASTE = "\x1b[200~{}\x1b[201~"
UP, CTRL_C, CTRL_D = "\x1b[A", "\x03", "\x04"


@pytest.fixture
def run(tiny):
    return ["run", "-m", str(tiny()), "--threads", "1", "--temperature", "0", "--max-tokens", "6"]


@pytest.fixture
def saved(tmp_path):
    def save(screen):
        assert "Saved" in screen.say(f"/save {tmp_path}/chat.json")
        return json.loads((tmp_path / "chat.json").read_bytes())

    return save


def chat(run, *flags):
    screen = Screen([*COMMAND, *run, *flags])
    screen.wait_for_prompt()
    return screen


def said(document, role="user"):
    return [message["content"] for message in document["messages"] if message["role"] == role]


def test_editing_pasting_completion_and_history(run, saved, localspec_home):
    with chat(run) as screen:
        screen.say(PASTE.format("  one\r\n/exit\r\nthree"))
        screen.say("a\\\rb\x1b\rc")
        screen.say("wrong" + CTRL_C + "ight\x01r")
        screen.say(" a secret")
        screen.type("/sta\t")
        screen.wait_for(lambda: screen.text.endswith("/stats"))
        assert "Messages: 8" in screen.say("")
        assert said(saved(screen)) == ["  one\n/exit\nthree", "a\nb\nc", "right", "a secret"]
        screen.say("last words")
        screen.type(CTRL_D)
        assert screen.finish() == 0
    history = localspec_home / "history.json"
    assert stat.S_IMODE(history.stat().st_mode) == 0o600 and "secret" not in history.read_text()
    with chat(run) as screen:
        screen.type(UP)
        screen.wait_for(lambda: screen.text.endswith("> last words"))
        screen.type(CTRL_C + CTRL_C)
        assert screen.finish() == 130


def test_a_file_and_another_model_join_the_conversation(run, saved, tiny, tmp_path):
    (notes := tmp_path / "my notes.txt").write_text("Zo\u00eb\r\n", "utf-16")
    (tmp_path / "long.txt").write_text("x y " * 9000)
    other = tiny("qwen2")
    with chat(run, "--context-length", "512") as screen:
        assert "error:" in screen.say(f"/file {tmp_path}/long.txt")
        assert "goes with" in screen.say(f"/file '{notes}'")
        screen.say("Who?")
        assert "error:" in screen.say("/model absent.gguf")
        assert "Unknown command" in screen.say("/show info")
        screen.say("/set max_tokens 3")
        assert "qwen2" in screen.say(f"/model {other}")
        screen.say("Again")
        document = saved(screen)
    assert said(document) == ["my notes.txt:\n```\nZo\u00eb\n```\n\nWho?", "Again"]
    with Runner(other) as runner:
        wanted = runner.chat(document["messages"][:-1], temperature=0, max_tokens=3).text
    assert said(document, "assistant")[-1] == wanted


def test_commands_change_the_reply_and_a_saved_chat_goes_on(run, saved, tmp_path, localspec_home):
    wanted = json_of(*run, "hi", "--system", "Be brief", "--max-tokens", 9)["text"]
    with chat(run, "--no-history") as screen:
        assert "no message" in screen.say("/retry")
        screen.say("hi")
        screen.say("/system Be brief")
        assert "max_tokens: 9" in screen.say("/set parameter max-tokens 9")
        assert "9 tokens" in screen.say("/retry")
        first = saved(screen)
        assert [message["content"] for message in first["messages"]] == ["Be brief", "hi", wanted]
        assert "All replies: 15 tokens" in screen.say("/stats")
        for line, message in {
            "/set temperature -1": "temperature must be at least 0",
            "/set temprature 1": "Did you mean temperature?",
            "/set stop 'a": "unclosed quote",
            "/retyr": "Did you mean /retry?",
            "/clear all": "takes nothing",
            "/save": "needs one file",
            f"/load {tmp_path}/absent": "Cannot read",
            f"/save {tmp_path}/{'x' * 300}": "error:",
        }.items():
            assert message in screen.say(line)
        assert saved(screen) == first

        screen.say("/etc/hosts holds what?")
        second = saved(screen)
        (tmp_path / "first.json").write_text(json.dumps(first), "utf-16")
        for line in ("/clear", "/system none", "/set max_tokens default"):
            screen.say(line)
        assert (saved(screen)["messages"], saved(screen)["options"]["max_tokens"]) == ([], 6)
        assert "Loaded 2 messages" in screen.say(f"/load '{tmp_path}/first.json'")
        screen.say("/etc/hosts holds what?")
        assert saved(screen) == second and len(said(second)) == 2
    assert not (localspec_home / "history.json").exists()


def test_a_long_chat_is_cut_to_fit_and_saved_whole(run, saved, tmp_path):
    turn = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (tmp_path / "long.json").write_text(json.dumps({"version": 1, "messages": turn * 1000}))
    with chat(run, "--context-length", 256) as screen:
        screen.say(f"/load {tmp_path}/long.json")
        assert "The context is full" in screen.say("hi")
        assert len(saved(screen)["messages"]) == 2002


def test_ctrl_c_stops_the_reply_and_keeps_the_conversation(run, saved, localspec_home):
    localspec_home.mkdir()
    (localspec_home / "history.json").write_text('{"version": 2}')
    with chat(run, "--context-length", 32768, "--regex", "[a-z ]{30000}") as screen:
        assert "keeps no history" in screen.text
        screen.say("hi")
        screen.say("/set max_tokens none")
        screen.type("go on\r")
        screen.wait_for(lambda: len(screen.text.partition("> go on\n")[2]) > 60)
        shown = screen.say(CTRL_C, end="")
        document = saved(screen)
        assert "Stopped" in shown and said(document) == ["hi", "go on"]
        assert len(said(document, "assistant")[1]) > 40
    assert (localspec_home / "history.json").read_text() == '{"version": 2}'


@pytest.mark.parametrize(
    ("flags", "term", "drawn"),
    [([], "xterm", True), (["--no-markdown"], "xterm", False), ([], "dumb", False)],
)
def test_markdown_is_drawn_only_where_it_is_wanted_and_can_be(run, flags, term, drawn):
    with Screen([*COMMAND, *run, "hi", *flags], term=term) as screen:
        assert screen.finish() == 0 and "6 tokens" in screen.text
        assert (b"\x1b[?7l" in screen.raw) == drawn
