"""The settings of one loaded model. Importing this module loads nothing native."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

CacheType = Literal["f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
Count = Annotated[int, Field(ge=0, le=2**24)]
Factor = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class FirstCount(int):
    """A number of threads that the user did not ask for. Passes start with it, and may find a better one."""


class Knobs(BaseModel):
    """How to load a model and its context. For a count or a factor, 0 means "choose for me"."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    gpu_layers: Annotated[int, Field(ge=-1, le=2**24)] = 0  # -1 offloads every layer
    n_threads: Annotated[int, Field(ge=0, le=256)] = 0  # 0: chosen at run time, from the physical cores
    n_batch: Annotated[int, Field(ge=1, le=2**24)] = 512
    n_ubatch: Count = 0  # 0: n_batch, up to 512
    flash_attn: bool = True
    context_length: Count = 0  # 0: the model's own, as far as memory allows; for a draft, the target's
    use_mlock: bool = False
    cache_type_k: CacheType = "f16"
    cache_type_v: CacheType = "f16"
    tensor_split: tuple[Factor, ...] = ()
    split_mode: Literal["none", "layer", "row"] = "layer"
    main_gpu: Annotated[int, Field(ge=0, le=255)] = 0
    offload_kqv: bool = True
    rope_freq_base: Factor = 0.0  # 0: the model's own
    rope_freq_scale: Factor = 0.0  # 0: the model's own

    @field_validator("cache_type_k", "cache_type_v", "split_mode", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("split_mode", mode="before")
    @classmethod
    def _empty_is_default(cls, value: Any) -> Any:
        return "layer" if value == "" else value

    @field_validator("tensor_split", mode="before")
    @classmethod
    def _comma_separated(cls, value: Any) -> Any:
        if isinstance(value, str):
            return [part for part in value.split(",") if part.strip()]
        return [value] if isinstance(value, int | float) else value
