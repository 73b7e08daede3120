"""The options that constrain an answer, as flags and YAML give them: in files, and one over another."""

from pathlib import Path

from localspec.config.layer import Values
from localspec.config.validation import Given, SettingError, brief
from localspec.encoding import decode_text
from localspec.grammar.constraints import CONSTRAINTS
from localspec.storage import expanded

MAX_BYTES = 4 * 2**20


def with_constraints(base: Values, top: Values) -> Values:
    """`top` over `base`. A request has one constraint, so any in `top` replaces any in `base`."""
    replaced = any(_constrains(name, item.value) for name, item in top.items())
    return {name: item for name, item in base.items() if not (replaced and name in CONSTRAINTS)} | top


def _constrains(name: str, value: object) -> bool:
    if name == "json_object":
        return str(value).lower() not in ("false", "no", "off", "0")
    return name in CONSTRAINTS and value != ""


def load_constraint_files(request: Values, base_dir: Path) -> Values:
    """A config file's request options, with the text of the files that they name."""
    loaded = dict(request)
    for name in ("grammar", "json_schema"):
        item = loaded.pop(name, None)
        if item is None or item.value == "":  # agents write an empty string for "not set"
            continue
        inline = name == "json_schema" and isinstance(item.value, str) and item.value.lstrip().startswith("{")
        loaded[name] = item if inline else Given(read_text(item, base_dir), item.key)
    return loaded


def read_text(item: Given, base_dir: Path | None = None) -> str:
    """The text of the file that a setting names, with plain line ends."""
    if not isinstance(item.value, str) or not item.value.strip() or "\0" in item.value:
        raise SettingError(item.key, f"must be a file's path, not {brief(item.value)}.")
    path = (base_dir or Path()) / expanded(item.value)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        name = path if len(str(path)) < 300 and str(path).isprintable() else brief(item.value)
        raise SettingError(item.key, f"must name a file. Cannot read {name}: {error.strerror}.") from error
    if len(data) > MAX_BYTES:
        raise SettingError(item.key, f"names {path}, which is over the limit of {MAX_BYTES >> 20} MiB.")
    text = decode_text(data).replace("\r\n", "\n")
    if not text.strip() or "\0" in text:
        raise SettingError(item.key, f"names {path}, which is {'not text' if text.strip() else 'empty'}.")
    return text
