"""The names of the drafting methods. It imports little, because `--help` lists them."""

from localspec.config.head_methods import HEAD_METHODS

# Each is a module of `localspec.drafters` with a function `for_slots`. "auto" uses them all.
MODEL_FREE = ("ngram", "suffix", "recycle")
UNIVERSAL = "universal"
DRAFT_MODELS = ("draft_model", UNIVERSAL)  # with the target's tokenizer, and with any
METHODS = ("auto", "none", *DRAFT_MODELS, *MODEL_FREE, *HEAD_METHODS)
