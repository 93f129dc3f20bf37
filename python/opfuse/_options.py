"""Keyword arguments as the library's options, which have the command line's names and values."""

from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path


def _settings(name: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        separator = ":" if name == "dim" else ","
        for key, sizes in value.items():
            listed = isinstance(sizes, Iterable) and not isinstance(sizes, str)
            yield name, f"{key}={separator.join(map(str, sizes)) if listed else sizes}"
    elif name == "contexts" and isinstance(value, list | tuple):
        yield name, ",".join(map(str, value))
    elif isinstance(value, list | tuple):
        for entry in value:
            yield from _settings(name, entry)
    elif name == "rules" and isinstance(value, PathLike):
        yield name, Path(value).read_text(encoding="utf-8")
        yield "protect", str(Path(value))
    elif value is not None:
        yield name, str(value)


def settings(options: Mapping[str, object]) -> list[tuple[str, str]]:
    """A mapping or a list sets its option once for each entry, and None does not set it.

    A name may end in an underscore, as `from_` must.
    """
    return [
        setting
        for name, value in options.items()
        for setting in _settings(name.removesuffix("_").replace("_", "-"), value)
    ]
