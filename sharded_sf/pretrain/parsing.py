"""Reading a dataclass of options from YAML files and dotted flags."""

import contextlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any, TypeVar

import yaml
from jsonargparse import ActionConfigFile, ArgumentError, ArgumentParser, get_loader, set_loader, set_parsing_settings

from sharded_sf.pretrain.errors import ConfigError

T = TypeVar("T")

_MODE = "json_or_yaml"
_DEEPEST_NESTING = 50


class _StrictLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, of which YAML's loaders keep the last, and endless nesting."""

    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > _DEEPEST_NESTING:
            raise ConfigError(f"the options are nested more than {_DEEPEST_NESTING} deep, at line {self.line + 1}")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            line = key.start_mark.line + 1
            if key.value in lines:
                raise ConfigError(f"{key.value} is given twice, in lines {lines[key.value]} and {line}: keep one")
            lines[key.value] = line
        return node


def _with_blocks_first(options: dict[Any, Any], seen: set[str], prefix: str = "") -> dict[Any, Any]:
    """Put each block before the dotted keys that reach into it, which the parser would otherwise drop.

    An option that is given in both ways is refused.
    """
    ordered = {}
    for key in sorted(options, key=lambda key: _blocks_above(str(key), options)):
        name, value = f"{prefix}{key}", options[key]
        if name in seen:
            raise ConfigError(f"{name} is given twice: keep one")
        seen.add(name)
        ordered[key] = _with_blocks_first(value, seen, f"{name}.") if isinstance(value, dict) else value
    return ordered


def _blocks_above(key: str, options: dict[Any, Any]) -> int:
    return sum(key[:place] in options for place, character in enumerate(key) if character == ".")


@contextlib.contextmanager
def _loading_strictly() -> Iterator[None]:
    """Check every file and value that the parser loads."""
    load, errors = get_loader(_MODE), (json.JSONDecodeError, yaml.YAMLError)

    def check_and_load(text: str) -> Any:
        with contextlib.suppress(yaml.YAMLError):  # the parser's own loader reports these
            yaml.compose(text.expandtabs(), _StrictLoader)  # JSON may be indented with tabs
        loaded = load(text)
        return _with_blocks_first(loaded, set()) if isinstance(loaded, dict) else loaded

    set_loader(_MODE, check_and_load, errors)
    try:
        yield
    finally:
        set_loader(_MODE, load, errors)


class _MergedFile(ActionConfigFile):
    """Merges a `--config` file into earlier options key by key.

    The parser's own action would replace a dictionary whole.
    """

    def __call__(self, parser: Any, options: Any, values: Any, option_string: Any = None) -> None:
        earlier = {name: value for name, value in options.items() if isinstance(value, dict)}
        super().__call__(parser, options, values, option_string)
        for name, value in earlier.items():
            options[name] = _merged(value, options[name])


def _merged(earlier: Any, later: Any) -> Any:
    """Merge dictionaries key by key, at any depth. An empty dictionary clears the earlier one."""
    if not (isinstance(earlier, dict) and isinstance(later, dict) and later):
        return later
    return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}


def parse_options(kind: type[T], argv: Sequence[str] | None, *, prog: str, usage: str | None = None) -> T:
    set_parsing_settings(docstring_parse_attribute_docstrings=True)
    parser = ArgumentParser(prog=prog, usage=usage, exit_on_error=False, allow_abbrev=False, parser_mode=_MODE)
    parser.add_argument("--config", action=_MergedFile, help="A YAML file of options. Later ones win, key by key.")
    parser.add_class_arguments(kind)
    try:
        with _loading_strictly():
            options = parser.instantiate(parser.parse_args(argv))
    except ArgumentError as error:
        raise ConfigError(str(error)) from None
    return kind(**{each.name: options[each.name] for each in fields(kind)})  # type: ignore[arg-type]


def expand_home(options: object, *names: str) -> None:
    """Expand a leading ~ in these options. No shell does that in a file, or in --option=~/x."""
    for name in names:
        if path := getattr(options, name):
            setattr(options, name, os.path.expanduser(path))  # noqa: PTH111 - Path would drop a leading ./
