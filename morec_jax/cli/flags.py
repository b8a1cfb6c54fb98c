"""absl flags for one command at a time, made from the settings' dataclasses."""

from collections.abc import Iterable
from dataclasses import Field, fields
from typing import Any

from absl import flags

from morec_jax.errors import InputError, parse_path
from morec_jax.registry import get_setting_fields

PATH_FLAGS = ("out", "run", "work")
_DEFINE: dict[type, Any] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    str: flags.DEFINE_string,
    list: flags.DEFINE_list,
    tuple: flags.DEFINE_multi_string,  # a flag that may be repeated
}


class Flags:
    def __init__(self) -> None:
        self._values = flags.FlagValues()
        self._values.set_gnu_getopt()

    def add(
        self,
        name: str,
        kind: type,
        help: str,
        default: Any = None,
        required: bool = False,
        section: str = "Command",
    ) -> None:
        """Defines `--name`, which `--help` lists under the heading `section`."""
        help += " Required." if required else ""
        _DEFINE[kind](name, default, help, flag_values=self._values, module_name=section)
        if required:  # absl's `required=True` would accept an empty value, as in `--out=$UNSET`
            flags.register_validator(name, bool, f"--{name} is required.", self._values)

    def add_log(self, required: bool) -> None:
        help = "The log: a file, a folder of parts, or a prepared folder."
        help += "" if required else " Without it: a simulated log."
        self.add("data", str, help, required=required)
        self.add("items", str, "A table of item_id and features.")
        self.add("users", str, "A table of user_id and features.")

    def add_run(self) -> None:
        self.add("run", str, "The folder that `morec train` wrote.", required=True)

    def add_settings(self, skip: tuple[str, ...]) -> None:
        specs = (spec for spec in get_setting_fields().values() if spec.name not in skip)
        self._add_specs(specs, "Settings")

    def add_fields(self, options: type) -> None:
        self._add_specs(fields(options), options.__name__)

    def _add_specs(self, specs: Iterable[Field[Any]], section: str) -> None:
        for spec in specs:
            choices = spec.metadata.get("choices")
            help = spec.metadata["help"] + (f" One of {', '.join(choices)}." if choices else "")
            self.add(spec.name, type(spec.default), help, spec.default, section=section)

    def parse(self, arguments: list[str]) -> dict[str, Any]:
        """Only the flags that were given, so that a model's own defaults hold for the others."""
        try:
            extra = self._values(["morec", *arguments])[1:]
        except (flags.Error, UnicodeError) as error:
            raise InputError(str(error)) from None
        if extra:
            raise InputError(f"Unexpected argument {extra[0]!r}. Flags are written --name=value.")
        given = {
            name: self._values[name].value for name in self._values if self._values[name].present
        }
        for name in PATH_FLAGS:
            if given.get(name):
                parse_path(given[name], f"--{name}")
        return given

    def format_help(self) -> str:
        return self._values.get_help()
