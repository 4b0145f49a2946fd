"""Reading a dataclass of options from YAML files and dotted flags."""

import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, TypeVar

from jsonargparse import ActionConfigFile, ArgumentError, ArgumentParser, set_parsing_settings

from sharded_sf.pretrain.errors import ConfigError

T = TypeVar("T")


class _MergedFile(ActionConfigFile):
    """The parser's own action would replace a dictionary whole."""

    def __call__(self, parser: Any, options: Any, values: Any, option_string: Any = None) -> None:
        earlier = {name: value for name, value in options.items() if isinstance(value, dict)}
        super().__call__(parser, options, values, option_string)
        for name, value in earlier.items():
            options[name] = _merged(value, options[name])


def _merged(earlier: Any, later: Any) -> Any:
    """Key by key, at any depth. An empty dictionary clears the earlier one."""
    if not (isinstance(earlier, dict) and isinstance(later, dict) and later):
        return later
    return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}


def parse_options(kind: type[T], argv: Sequence[str] | None, *, prog: str, usage: str | None = None) -> T:
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = ArgumentParser(prog=prog, usage=usage, exit_on_error=False, allow_abbrev=False)
    parser.add_argument("--config", action=_MergedFile, help="A YAML file of options. Later ones win, key by key.")
    parser.add_class_arguments(kind)
    try:
        options = parser.instantiate(parser.parse_args(argv))
    except ArgumentError as error:
        raise ConfigError(str(error)) from None
    return kind(**{each.name: options[each.name] for each in fields(kind)})  # type: ignore[arg-type]


def expand_home(options: object, *names: str) -> None:
    """No shell expands the ~ in a file, or in --option=~/x."""
    for name in names:
        if path := getattr(options, name):
            setattr(options, name, os.path.expanduser(path))  # noqa: PTH111 - Path would drop a leading ./
