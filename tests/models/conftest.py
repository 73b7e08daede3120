from mock_hub import hub, private_hub_cache  # noqa: F401
