# An agent's whole configuration, of which localspec uses three sections.
models:
  default: lead
  lead:
    path: smollm2_1_7b
    adapter: qwen35
    context_length: 16384
    gpu_layers: -1
    keep_warm: true
    cache_type_k: q8_0
    n_threads: 0
    tensor_split: ""
    split_mode: ""
    rope_freq_base: 1e6
    allowed_tools:
      - filesystem.read_file
    temperature: 0.2
    max_output_tokens: 256
    identity: false
    speculative:
      mtp: false
  scribe:
    path: smollm2_360m
    n_threads: 3
  router:
    path: not_in_the_registry

inference:
  speculative:
    enabled: true
    n_draft: 4
    mtp: false
    draft:
      path: smollm2_135m
      n_threads: 2
      flash_attn: false
  prompt_cache:
    enabled: false
    max_bytes: 536870912

generation:
  max_tokens: 4096
  default_temperature: 0.6
  default_top_p: 0.8
  stream_output: false
  budget_mode: off
  system: "Réponds en français."

routing:
  enabled: false
mcp:
  external_servers:
    files: {command: serve, env: {Path: a, PATH: b}}
log_level: INFO
