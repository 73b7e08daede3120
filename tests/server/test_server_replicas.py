"""The examples of replicas: two server processes behind each proxy that is installed."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from server_support import ENDLESS, HELLO, Site, wait_until

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples" / "replicas"
# LiteLLM fetches these lists unless it is told to use its own copies.
OFFLINE = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
PROXIES = {
    "nginx": ("nginx.conf", "-p . -e stderr -c nginx.conf", "x-session-id"),
    "litellm": ("litellm.yaml", "--config litellm.yaml --host 127.0.0.1 --port {}", "x-litellm-session-id"),
}


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("program", PROXIES)
def test_a_conversation_stays_on_one_replica_and_outlives_it(tiny, tmp_path, program):
    if not (found := shutil.which(program, path=os.environ["PATH"] + ":/usr/sbin")):
        pytest.skip(f"needs {program}")
    file, flags, header = PROXIES[program]
    with ExitStack() as stack:

        def start(command, stop, **options):
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.DEVNULL, **options))
            stack.callback(process.send_signal, stop)
            return process

        serve = [
            sys.executable,
            "-m",
            "localspec",
            "serve",
            tiny(quant="q8_0"),
            "--port",
            "0",
            "--threads",
            "1",
        ]
        processes = [
            start(
                [*serve, *own], getattr(signal, "SIGKILL", signal.SIGTERM), stderr=subprocess.PIPE, text=True
            )
            for own in (["--method", "none"], ["--method", "auto", "--n-parallel", "2"])
        ]
        replicas = [Site(process.stderr.readline().split()[-1].removesuffix("/v1")) for process in processes]
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        text = (EXAMPLES / file).read_text()
        for written, ours in (("7740", port), ("7741", replicas[0].port), ("7742", replicas[1].port)):
            text = text.replace(f"127.0.0.1:{written}", f"127.0.0.1:{ours}")
        (tmp_path / file).write_text(text)
        environment = os.environ | {f"LITELLM_LOCAL_{name}": "True" for name in OFFLINE}
        key = environment["LITELLM_MASTER_KEY"] = f"sk-{secrets.token_hex(32)}"
        proxy = start([found, *flags.format(port).split()], signal.SIGTERM, cwd=tmp_path, env=environment)
        wait_until(lambda: is_listening(port) or proxy.poll() is not None, patience=300)
        front = Site(f"http://127.0.0.1:{port}", key)

        def ask(session, site=front, **fields):
            return site.chat("default", HELLO, seed=1, extra_headers={header: f"session-{session}"}, **fields)

        def answered():
            return [replica.metric("responses_total", status=200) for replica in replicas]

        first, second = (ask(0, replica) for replica in replicas)
        assert first.logits_digest == second.logits_digest
        expected, homes = first.choices[0].message.content, {}
        for session in range(30):
            before = answered()
            assert [ask(session).choices[0].message.content for _ in range(3)] == [expected] * 3
            gained = [now - then for now, then in zip(answered(), before, strict=True)]
            assert sorted(gained) == [0, 3]
            homes[gained.index(3)] = session
            if len(homes) == 2:
                break

        doomed = psutil.Process(processes[0].pid)
        begun = ask(homes[0], stream=True, n=16, **ENDLESS)
        next(begun)
        doomed.suspend()
        with ThreadPoolExecutor(2) as clients:
            whole, streamed = (clients.submit(ask, homes[0], stream=stream) for stream in (False, True))
            # The system takes connections for a suspended process: those of the stream, and of both requests.
            wait_until(lambda: unanswered(replicas[0].port) >= 3)
            doomed.kill()
        assert whole.result().choices[0].message.content == expected
        assert (
            "".join(part.choices[0].delta.content or "" for part in streamed.result() if part.choices)
            == expected
        )
        with pytest.raises(Exception, match=r"(?i)incomplete|connection|payload"):  # never a silent cut
            list(begun)
        assert (
            ask(homes[0]).choices[0].message.content == ask(homes[1]).choices[0].message.content == expected
        )


def unanswered(port):
    links = psutil.net_connections("tcp")
    return sum(link.status == psutil.CONN_ESTABLISHED and link.raddr.port == port for link in links)
