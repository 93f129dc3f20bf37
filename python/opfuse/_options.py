"""Keyword arguments as the library's options, which have the command line's names and values."""

from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path


def _values(name: str, value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        separator = ":" if name == "dim" else ","
        for key, sizes in value.items():
            listed = isinstance(sizes, Iterable) and not isinstance(sizes, str)
            yield f"{key}={separator.join(map(str, sizes)) if listed else sizes}"
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from _values(name, entry)
    elif name == "rules" and isinstance(value, PathLike):
        yield Path(value).read_text(encoding="utf-8")
    elif value is not None:
        yield str(value)


def settings(options: Mapping[str, object]) -> list[tuple[str, str]]:
    """A mapping or a list sets its option once for each entry, and None does not set it."""
    return [
        (name.replace("_", "-"), text)
        for name, value in options.items()
        for text in _values(name, value)
    ]
