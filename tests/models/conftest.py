import pytest
from mock_hub import MockHub


@pytest.fixture(autouse=True)
def _private_hub_cache(request, monkeypatch):
    """Keep the user's Hugging Face cache and token out of tests that use no real model."""
    if request.node.get_closest_marker("real_model"):
        return
    for name in ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    monkeypatch.setattr("localspec.models.external._OLLAMA_SERVICE", request.getfixturevalue("tmp_path"))


@pytest.fixture
def hub(monkeypatch):
    """An empty Hugging Face on the loopback interface, which all downloads go to."""
    with MockHub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("localspec.models.hub._PAUSE_SECONDS", 0)
        yield server
