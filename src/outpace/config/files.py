"""Read and write YAML, in files and in the KEY=VALUE arguments of a command.

Numbers differ from PyYAML's defaults: 3e-4 is a number, while 010, 12:30 and dates stay text.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from outpace_worker.errors import UsageError

PathLike = str | os.PathLike[str]

_MAX_DEPTH = 100
_NO_BREAK_SPACE = "\xa0"
_TAG = "tag:yaml.org,2002:"
_NUMBERS = {
    "int": r"[-+]?(0|[1-9][0-9_]*)$",
    "float": r"[-+]?((\d[\d_]*\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)$|\.nan$",
}
_ARGUMENT_TYPES = _NUMBERS | {"bool": r"(?i:true|false)$", "null": r"(None|null)$"}
_QUOTED_OR_PARENTHESIS = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|[()]""")
# The advice to add when PyYAML's error contains this phrase.
_FIXES = {
    "expected ':'": "Write `key: value`, with a space after the colon.",
    "another document": "Remove the line of dashes.",
    "escape": "Put a Windows path in single quotes.",
    r"'\t'": "Use spaces, not tabs.",
    "'`'": "Remove Markdown's lines of backticks.",
    "'!ArenaConfig'": "Give an arena as --env-arg arena=FILE.",
}


class _Loader(yaml.SafeLoader):
    def construct_tuple(self, node: Any) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node, deep=True))


class _UniqueKeyLoader(_Loader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise _error_at(key, f"{key.value!r} is set twice; keep one")
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _ArgumentLoader(_UniqueKeyLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, value in node.value:
            # YAML would read {a:1} as the key "a:1" with no value.
            if value.start_mark.index == value.end_mark.index:
                raise _error_at(key, "a key has no value")
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, rule) for tag, rule in rules if not tag.endswith(("int", "float", "timestamp"))]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _name, _pattern in _NUMBERS.items():
    # The dumper needs the patterns too, to quote text that would read back as a number.
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(_TAG + _name, re.compile(_pattern), list("-+.0123456789"))
_ArgumentLoader.yaml_implicit_resolvers = {
    None: [(_TAG + name, re.compile(pattern)) for name, pattern in _ARGUMENT_TYPES.items()]
}
_NUMPY_SCALAR: type[Any] = np.generic
_Dumper.add_multi_representer(_NUMPY_SCALAR, lambda dumper, n: dumper.represent_data(n.item()))
# An env that was given a tuple must get a tuple again on resume.
_Dumper.add_representer(tuple, lambda dumper, items: dumper.represent_sequence("!tuple", items))
_Loader.add_constructor("!tuple", _Loader.construct_tuple)


def read(path: Path, allow_duplicate_keys: bool = False) -> dict[str, Any]:
    """Read a config file, which must hold a mapping or be empty."""
    _, data = load_file(path, _Loader if allow_duplicate_keys else _UniqueKeyLoader, "config")
    if not isinstance(data, dict | None):
        raise UsageError(
            f"{path} must hold lines of the form `key: value`, with a space after the colon."
        )
    return {str(key): value for key, value in (data or {}).items()}


def load_file(path: Path, loader: type[yaml.SafeLoader], description: str) -> tuple[str, Any]:
    """Return the text and the data of a YAML file. PyYAML decides the encoding."""
    try:
        raw = path.read_bytes()
        text = raw.decode(yaml.reader.Reader(raw).encoding).removeprefix("\ufeff")
        return text, load(text, loader)
    except OSError as error:
        raise UsageError(f"Cannot read the {description} {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(
            f"{path} is not plain UTF-8 text: it has the code {error.character:#04x} at position "
            f"{error.position}. Save the file as UTF-8, with no control characters."
        ) from None
    except yaml.MarkedYAMLError as error:
        raise UsageError(_syntax_error_message(path, error)) from None
    except ValueError as error:
        raise UsageError(f"{path} has a value that cannot be read: {error}.") from None


def load(text: str, loader: type[yaml.SafeLoader] = _UniqueKeyLoader) -> Any:
    _check_syntax(text)
    return yaml.load(text, loader)


def dump(data: Mapping[str, Any]) -> str:
    return yaml.dump(dict(data), Dumper=_Dumper, sort_keys=False, allow_unicode=False)


def can_dump(env_arg: Any) -> bool:
    """Return whether a config file can hold this env argument."""
    try:
        _check_syntax(dump({"env_args": {"name": env_arg}}))
    except (yaml.YAMLError, RecursionError):
        return False
    return True


def pairs(arguments: Mapping[str, Any] | Iterable[str] | None, option: str) -> dict[str, Any]:
    """Parse the KEY=VALUE arguments of an option. A mapping from Python needs no parsing."""
    if arguments is None or isinstance(arguments, Mapping):
        return dict(arguments or {})
    result = {}
    for argument in [arguments] if isinstance(arguments, str) else arguments:
        key, equals, value = argument.partition("=")
        if not (equals and key.strip()):
            raise UsageError(f"{option} takes KEY=VALUE, not {argument!r}.")
        try:
            result[key.strip()] = _parse_argument(value)
        except (yaml.YAMLError, ValueError):
            raise UsageError(
                f"Cannot read {option} {argument:.200}. Write a list as [1, 2] and a mapping as "
                f"{{a: 1}}, nested at most {_MAX_DEPTH} deep. Put quotes around text that has "
                "brackets."
            ) from None
    return result


def _parse_argument(text: str) -> Any:
    """Read a number, true, false, None, a quoted string or brackets as YAML. Keep other text."""
    value = text.strip()
    is_typed = any(re.match(pattern, value) for pattern in _ARGUMENT_TYPES.values())
    if not (is_typed or value.startswith(("(", "[", "{", "'", '"'))):
        return text
    tuple_syntax = {"(": "!tuple [", ")": "]"}
    value = _QUOTED_OR_PARENTHESIS.sub(lambda match: tuple_syntax.get(match[0], match[0]), value)
    return load(value, _ArgumentLoader)


def _check_syntax(text: str) -> None:
    """Reject valid YAML that would overflow PyYAML's stack, or not mean what it appears to."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
            if depth > _MAX_DEPTH:
                raise _error_at(event, f"it is nested more than {_MAX_DEPTH} deep")
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        elif isinstance(event, yaml.ScalarEvent):
            is_unquoted = event.style is None
            if is_unquoted and _NO_BREAK_SPACE in event.value:
                raise _error_at(event, "it has a no-break space; type a normal space instead")


def _error_at(item: Any, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=item.start_mark)


def _syntax_error_message(path: Path, error: yaml.MarkedYAMLError) -> str:
    problem, mark = str(error.problem), error.problem_mark
    if "expected ':'" in problem:  # PyYAML notices a missing colon only on the next line.
        mark = error.context_mark
    elif problem.startswith("but "):
        problem = f"{error.context}, {problem}"
    fixes = [fix for phrase, fix in _FIXES.items() if phrase in problem]
    if mark and _NO_BREAK_SPACE in (mark.buffer or "") and "no-break" not in problem:
        fixes.append("The file has no-break spaces: type normal spaces instead.")
    line = f", line {mark.line + 1}" if mark else ""
    return " ".join([f"{path}{line} is not valid YAML: {problem}.", *fixes])
