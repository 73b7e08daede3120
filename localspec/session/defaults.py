"""The options that requests start from: ours, under the model's own, under the user's."""

import logging
from typing import Any

from localspec.config.options import RequestOptions
from localspec.config.settings import RunnerSettings
from localspec.errors import SettingError
from localspec.gguf_header import Header
from localspec.models import own_settings

USER = "user"
_SHOWN = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")  # and any other that is set


class Defaults:
    """`header` is the target's, if its file is here."""

    def __init__(self, settings: RunnerSettings, header: Header | None, *, quiet: bool = False) -> None:
        ref, given = settings.target.ref, settings.request
        self.options, self._sources = given, dict.fromkeys(given.model_fields_set, USER)
        for name, (value, source) in own_settings.request_options(ref, header).items() if header else ():
            try:
                if name not in self._sources:
                    self.options = self.options.merged(**{name: value})
                    self._sources[name] = source
            except SettingError as error:
                problem = error if name in RequestOptions.model_fields else f"localspec has no {name}."
                if not quiet:
                    logging.getLogger("localspec").warning("A setting of %s is not used: %s", ref, problem)

    def merged(self, overrides: dict[str, Any], *, chat: bool) -> RequestOptions:
        """Those of one request. The model's own system message is for chats."""
        own_system = not chat and self._sources.get("system", USER) != USER
        return self.options.merged(**{"system": None, **overrides} if own_system else overrides)

    def describe(self) -> dict[str, dict[str, Any]]:
        values = self.options.model_dump(mode="json", include={*_SHOWN, *self._sources})
        return {
            name: {"value": values[name], "source": self._sources.get(name, "default")} for name in values
        }
