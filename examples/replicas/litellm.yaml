# Two localspec servers behind LiteLLM's router: litellm --config litellm.yaml --host 127.0.0.1 --port 7740
# It starts only with a key for its clients, in LITELLM_MASTER_KEY: sk- and a long random text.
model_list:
  - model_name: default
    litellm_params: {model: openai/default, api_base: "http://127.0.0.1:7741/v1", api_key: none}
  - model_name: default
    litellm_params: {model: openai/default, api_base: "http://127.0.0.1:7742/v1", api_key: none}

router_settings:
  # Requests with one x-litellm-session-id header stay on the replica that has their prompt cached.
  optional_pre_call_checks: [session_affinity]
  num_retries: 3
  allowed_fails: 0  # a replica that fails is left out at once, so that the retry goes to another
  cooldown_time: 10
  timeout: 3600
