"""pyproject.toml reads the version here, since a checkout that a Ray job uploads has no metadata."""

VERSION = "0.1.0"
