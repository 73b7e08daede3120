import pytest

from localspec import Runner
from localspec.config.build import from_keywords
from localspec.drafters.reply_cache import ReplyCache
from localspec.session.loading import load
from localspec.session.plan import Plan

REPLIES = [[1, 2, 3], [99, 0]]


@pytest.fixture
def path(tmp_path):
    ReplyCache(tmp_path / "replies", b"ours", 100).write(REPLIES)
    return tmp_path / "replies"


def test_round_trip(path):
    assert ReplyCache(path, b"ours", 100).read() == REPLIES
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda data: b"my notes", "other kind"),
        (lambda data: data[:20], "damaged"),
        (lambda data: data[:-4], "damaged"),
        (lambda data: data[:-4] + b"\1\0\0\0", "damaged"),
        (lambda data: data[:8] + b"\2" + data[9:], "version 2"),
        (lambda data: data[:12] + bytes(32) + data[44:], "another tokenizer"),
    ],
)
def test_an_unusable_file_gets_one_notice_and_is_kept(path, caplog, change, problem):
    path.write_bytes(data := change(path.read_bytes()))
    cache = ReplyCache(path, b"ours", 100)
    assert cache.read() == []
    cache.write([[4, 5]])
    [notice] = caplog.messages
    assert problem in notice and path.read_bytes() == data


def test_a_failed_write_is_a_notice(path, caplog):
    ReplyCache(path / "inside", b"ours", 100).write(REPLIES)
    assert "not saved" in caplog.text


def test_replies_outlive_the_runner_but_benchmarks_leave_them_alone(tiny, tmp_path):
    config = {"method": "suffix", "adaptive": False, "suffix_decoding_cache": tmp_path / "replies"}
    passes = []
    for _ in range(2):
        with Runner(tiny(), n_threads=1, speculative_config=config) as runner:
            passes.append(runner.generate("hello", max_tokens=40, seed=1).stats.spec_verify_ct)
    assert passes[1] < passes[0] / 2
    stored = (tmp_path / "replies").read_bytes()
    loaded = load(Plan.of(from_keywords(tiny(), config, {"n_threads": 1})))
    replies = loaded.decoder().planner.teams[0][0].replies
    assert replies.all() == []
    replies.remember([[1, 2]])
    loaded.close()
    assert (tmp_path / "replies").read_bytes() == stored
