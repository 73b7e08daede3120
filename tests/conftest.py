"""Fixtures for every test: private storage, tiny generated models and real downloaded ones."""

import ctypes
import inspect
import os
import signal
import sys
from pathlib import Path

import hypothesis
import pytest
from tiny import write_model

from localspec.errors import DownloadError

REAL_MODELS = Path(__file__).parent.parent / ".pytest_cache" / "localspec-home"
_HOMES = ("HOME", "USERPROFILE")
_OTHER_STORES = ("OLLAMA_MODELS", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME")
_REAL_ENVIRONMENT = {name: os.environ[name] for name in (*_HOMES, *_OTHER_STORES) if name in os.environ}

# A background job inherits an ignored SIGINT and would pass that on to the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.platform == "win32":
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)

hypothesis.settings.register_profile(
    "localspec", derandomize=True, deadline=None, suppress_health_check=[hypothesis.HealthCheck.too_slow]
)
hypothesis.settings.load_profile("localspec")


@pytest.fixture(autouse=True)
def localspec_home(tmp_path_factory, monkeypatch) -> Path:
    """Give each test empty storage, and hide the user's LM Studio, Ollama and Hugging Face models."""
    user = tmp_path_factory.mktemp("user")
    for name in _HOMES:
        monkeypatch.setenv(name, str(user))
    for name in _OTHER_STORES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("localspec.models.external._OLLAMA_SERVICE", user / "ollama-service")
    monkeypatch.setenv("LOCALSPEC_HOME", str(user / "localspec"))
    return user / "localspec"


@pytest.fixture(scope="session", autouse=True)
def _session_home(tmp_path_factory):
    """Keep fixtures that outlive one test out of the user's storage too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCALSPEC_HOME", str(tmp_path_factory.mktemp("session-home")))
        # Most tiny models share a few headers, so with one folder and one child, trials cost little.
        patch.setenv("LOCALSPEC_TRIALS", str(tmp_path_factory.mktemp("trials")))
        patch.setattr("localspec.engine.isolation.child.LINGER_SECONDS", 3600)
        yield


@pytest.fixture
def steady_planner(monkeypatch):
    """Planners whose passes take 1000 s by their own account, so that no real time sways what they draft."""
    from localspec.planner.search import Planner

    def planner(teams, _, limits, **options):
        return Planner(teams, 1000.0, limits, clock=lambda: 0.0, **options)

    monkeypatch.setattr("localspec.session.speculator.Planner", planner)
    monkeypatch.setattr("localspec.planner.costs.Costs.observe", lambda *_: None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(arch, **options)` is the path of a model from `write_model`. Tests share it: do not change it."""
    written: dict[tuple, Path] = {}

    def model(arch: str = "llama", **options) -> Path:
        call = inspect.signature(write_model).bind(None, arch, **options)
        call.apply_defaults()
        key = tuple(call.arguments.items())
        if key not in written:
            written[key] = write_model(tmp_path_factory.mktemp("tiny") / f"tiny-{arch}.gguf", arch, **options)
        return written[key]

    return model


@pytest.fixture(scope="session")
def real_model():
    """`real_model(spec)` is the path of a registry model, downloaded once and kept between test runs."""

    def model(spec: str) -> Path:
        from localspec.models.fetch import fetch
        from localspec.models.ref import resolve

        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("LOCALSPEC_HOME", str(REAL_MODELS))
            for name, value in _REAL_ENVIRONMENT.items():
                patch.setenv(name, value)
            try:
                return fetch(resolve(spec))
            except DownloadError as error:
                if os.environ.get("CI"):
                    raise
                pytest.skip(str(error))

    return model
