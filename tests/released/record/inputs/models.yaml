version: 1
models:
  mine:
    path: target.gguf
    draft: little
    aliases: [ours]
    family: tiny
    size: large
    quant: q8_0
  little:
    path: draft.gguf
  other:
    description: A model that is not here
    licence: mit
    architecture: llama
    tokenizer: tiny
    vocab_size: 384
    size_gb: 1.5
    quant: q4_k_m
    gguf: {repo: acme/other-GGUF, revision: main, file: other-Q4_K_M.gguf}
    safetensors: {repo: acme/other, revision: main}
