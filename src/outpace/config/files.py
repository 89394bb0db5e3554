"""Read and write YAML as people mean it: 3e-4 is a number, and 010 and 12:30 are not tricks."""

from __future__ import annotations

import ast
import codecs
import contextlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from outpace_worker.errors import UsageError

PathLike = str | os.PathLike[str]

_MOST_DEPTH = 100
_TAG = "tag:yaml.org,2002:"
_NUMBERS = {
    "int": r"[-+]?(0|[1-9][0-9_]*)$",
    "float": r"[-+]?((\d[\d_]*\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf)$|\.nan$",
}
# By a phrase of PyYAML's complaint.
_FIXES = {
    "expected ':'": "Write `key: value`, with a space after the colon.",
    "another document": "Remove the line of dashes.",
    "escape": "Put a Windows path in single quotes.",
    "'!ArenaConfig'": "Give an arena as --env-arg arena=FILE.",
}


class _LenientLoader(yaml.SafeLoader):
    def construct_tuple(self, node: Any) -> tuple[Any, ...]:
        return tuple(self.construct_sequence(node, deep=True))


class _Loader(_LenientLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    problem = f"{key.value!r} is set twice; keep one"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> Any:
        return super().represent_sequence(tag, sequence, flow_style=True)


_LenientLoader.yaml_implicit_resolvers = {
    first: [(tag, rule) for tag, rule in rules if not tag.endswith(("int", "float", "timestamp"))]
    for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _name, _pattern in _NUMBERS.items():
    # The dumper learns them too, so that it quotes text that would read back as a number.
    for _side in (_LenientLoader, _Dumper):
        _side.add_implicit_resolver(_TAG + _name, re.compile(_pattern), list("-+.0123456789"))
_NUMPY_SCALAR: type[Any] = np.generic
_Dumper.add_multi_representer(_NUMPY_SCALAR, lambda dumper, n: dumper.represent_data(n.item()))
# An env that was given a tuple must get one again on resume.
_Dumper.add_representer(tuple, lambda dumper, items: dumper.represent_sequence("!tuple", items))
_LenientLoader.add_constructor("!tuple", _LenientLoader.construct_tuple)


def read(path: Path, allows_repeats: bool = False) -> dict[str, Any]:
    data = parsed(path, _LenientLoader if allows_repeats else _Loader, "config")[1]
    if not isinstance(data, dict | None):
        raise UsageError(
            f"{path} must hold lines of the form `key: value`, a space after the colon."
        )
    return {str(key): value for key, value in (data or {}).items()}


def parsed(path: Path, loader: type[yaml.SafeLoader], role: str) -> tuple[str, Any]:
    """A file's text, cleaned of what editors leave in it, and what that says."""
    try:
        raw = path.read_bytes()
        text = _decode(raw)
        return text, loaded(text, loader)
    except OSError as error:
        raise UsageError(f"Cannot read the {role} {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        raise UsageError(f"{path}{_about_the_mistake(error, raw)}") from None
    except (yaml.YAMLError, ValueError):
        raise UsageError(f"{path} is not YAML text. Save it as UTF-8.") from None


def loaded(text: str, loader: type[yaml.SafeLoader] = _Loader) -> Any:
    _refuse_deep_nesting(text)
    return yaml.load(text, loader)


def _refuse_deep_nesting(text: str) -> None:
    """PyYAML parses without recursion, but builds with it."""
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > _MOST_DEPTH:
            problem = f"it is nested more than {_MOST_DEPTH} deep"
            mark: Any = event.start_mark
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _about_the_mistake(error: yaml.MarkedYAMLError, raw: bytes) -> str:
    problem, mark = str(error.problem), error.problem_mark
    if "expected ':'" in problem:  # Which is noticed only on the next line.
        mark = error.context_mark
    elif problem.startswith("but "):
        problem = f"{error.context}, {problem}"
    fixes = [fix for sign, fix in _FIXES.items() if sign in problem]
    fixes += ["Indent with spaces, not tabs."] if b"\n\t" in raw else []
    line = f", line {mark.line + 1}" if mark else ""
    return " ".join([f"{line} is not valid YAML: {problem}.", *fixes])


def dump(data: Mapping[str, Any]) -> str:
    return yaml.dump(dict(data), Dumper=_Dumper, sort_keys=False, allow_unicode=False)


def can_dump(value: Any) -> bool:
    try:
        _refuse_deep_nesting(dump({"env_args": {"name": value}}))
    except (yaml.YAMLError, RecursionError):
        return False
    return True


def pairs(given: Mapping[str, Any] | Iterable[str] | None, option: str) -> dict[str, Any]:
    """A mapping as it is, or KEY=VALUE texts with each value read as YAML."""
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    result = {}
    for text in [given] if isinstance(given, str) else given:
        key, equals, value = text.partition("=")
        if not (equals and key.strip()):
            raise UsageError(f"{option} takes KEY=VALUE, not {text!r}.")
        result[key.strip()] = _value_of(value, f"{option} {text}")
    return result


def _value_of(text: str, source: str) -> Any:
    """Outside brackets and quotes, all but numbers, true, false and None stays as it was typed."""
    words = {"true": True, "false": False, "None": None, "null": None}
    word = text.strip()
    if word in words or word.lower() in ("true", "false"):
        return words.get(word, word.lower() == "true")
    if any(re.fullmatch(pattern, word) for pattern in _NUMBERS.values()):
        return yaml.load(word, _Loader)
    if not word.startswith(("(", "[", "{", "'", '"')):
        return text
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(word)
    with contextlib.suppress(yaml.YAMLError, ValueError):
        value = loaded(word)
        if not (isinstance(value, dict) and any(":" in str(key) for key in value)):
            return value
    raise UsageError(
        f"Cannot read {source:.200}. Write a list as [1, 2] and a mapping as {{a: 1}}, nested at "
        f"most {_MOST_DEPTH} deep, and put quotes around text that begins with a bracket."
    )


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = data.decode("utf-16")
    else:
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError:  # Older Windows editors.
            text = data.decode("cp1252")
    # Editors and web pages leave these, and YAML refuses or misreads them.
    text = re.sub(r"(?m)^[ \t\xa0]+|:[\t\xa0]+|[\t\xa0]+(?=\r?$| *#)", _plain_spaces, text)
    return text.rstrip("\x1a")


def _plain_spaces(match: re.Match[str]) -> str:
    return match[0].replace("\t", "    ").replace("\xa0", " ")
