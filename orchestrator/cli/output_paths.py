"""Checks at the start of a long command that it can write its output files at the end."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from baton.errors import ConfigError

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def require_writable(flag: str, path: Path) -> None:
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise ConfigError(f"{flag} {path}: {path.parent} is not a folder that can be written to")
    if path.is_dir():
        raise ConfigError(f"{flag} {path}: that is a folder")


def require_plot_path(path: Path) -> None:
    if path.suffix.lower() not in PLOT_SUFFIXES:
        raise ConfigError(f"--plot {path}: the name must end in one of {', '.join(PLOT_SUFFIXES)}")
    require_writable("--plot", path)


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    """Raises an OSError from writing `path` again as a ConfigError."""
    try:
        yield
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from error
