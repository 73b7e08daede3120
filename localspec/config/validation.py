"""Validation whose every failure is one line that names the key as the user wrote it."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError, ValidatorFunctionWrapHandler, model_validator

from localspec.errors import SettingError, brief, did_you_mean

__all__ = ["Checked", "Given", "SettingError", "brief", "did_you_mean", "unknown_key", "validate"]

ModelT = TypeVar("ModelT", bound=BaseModel)

_REQUIREMENTS = {
    "int_type": "be a whole number",
    "int_parsing": "be a whole number",
    "int_from_float": "be a whole number",
    "float_type": "be a number",
    "float_parsing": "be a number",
    "finite_number": "be a finite number",
    "bool_type": "be true or false",
    "bool_parsing": "be true or false",
    "string_type": "be text",
    "string_unicode": "be valid Unicode text",
    "string_too_short": "be non-empty text",
    "tuple_type": "be a list",
    "greater_than": "be above {gt}",
    "greater_than_equal": "be at least {ge}",
    "less_than_equal": "be at most {le}",
    "literal_error": "be {expected}",
}


class Given(NamedTuple):
    """A value that is not validated yet, and the key under which the user gave it."""

    value: Any
    key: str


class Checked(BaseModel):
    """A frozen model that raises `SettingError` where pydantic would raise its own report."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    @model_validator(mode="wrap")
    @classmethod
    def _one_line_errors(cls, data: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        if isinstance(data, Mapping):
            _check_keys_and_booleans(cls, data)
        try:
            return handler(data)
        except ValidationError as error:
            raise _first_problem(cls, error) from None


def validate(model: type[ModelT], given: Mapping[str, Given]) -> ModelT:
    """Build `model` from the values in `given`, reporting a bad one under the user's key."""
    data = {name: item.value for name, item in given.items()}
    try:
        _check_keys_and_booleans(model, data)
        return model.model_validate(data)
    except (ValidationError, SettingError) as error:
        found = error if isinstance(error, SettingError) else _first_problem(model, error)
        key = given[found.key].key if found.key in given else found.key
        raise SettingError(key, found.problem) from None


def unknown_key(key: str, name: object, known: Collection[str]) -> SettingError:
    """The error for `name`, which the user wrote at `key` and is not among `known`."""
    hint = did_you_mean(name, known) or f" Known: {', '.join(sorted(known))}."
    return SettingError(key if key.isprintable() else repr(key), f"is not a setting.{hint}")


def _check_keys_and_booleans(model: type[BaseModel], data: Mapping[Any, Any]) -> None:
    for name, value in data.items():
        if name not in model.model_fields:
            raise unknown_key(str(name), name, model.model_fields)
        # pydantic would read True as 1, which hides a value given for the wrong key.
        items = value if isinstance(value, list | tuple) else [value]
        annotation = model.model_fields[name].annotation
        takes_booleans = annotation in (bool, bool | None) or name == "json_schema"  # true is a schema
        if not takes_booleans and any(isinstance(item, bool) for item in items):
            raise SettingError(name, f"is not a switch, so it cannot be {brief(value)}.")


def _first_problem(model: type[BaseModel], error: ValidationError) -> SettingError:
    detail = error.errors(include_url=False)[0]
    key = str(detail["loc"][0]) if detail["loc"] else model.__name__
    context = detail.get("ctx", {})
    if detail["type"] == "missing":
        return SettingError(key, "is required.")
    if detail["type"] == "value_error":
        return SettingError(key, str(context["error"]))
    if requirement := _REQUIREMENTS.get(detail["type"]):
        return SettingError(key, f"must {requirement.format(**context)}, not {brief(detail['input'])}.")
    return SettingError(key, f"cannot be {brief(detail['input'])}: {detail['msg']}.")
