"""Finds an API key that a typo has misplaced in a cluster file, and keeps secrets out of errors."""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from baton.config_yaml import error_at

SECRET_KEYS = ("api_key", "internal_request_auth_key")

_SECRET_NAME = r"[\w-]{0,32}(api[-_ ]?key|auth[-_]key)"
# This finds a secret's setting inside other text.
_EMBEDDED_SECRET = re.compile(
    rf"^[ \t]*{_SECRET_NAME}[ \t]*[:=]"  # as its own line, in a block that it was indented into
    rf"|\A{_SECRET_NAME}[^\w./-]"  # at the start, as in `api_key SECRET`
    rf"|[\s,;]{_SECRET_NAME}[ \t]*[:=]\s*+\S++\s*+\Z",  # at the end, as in `model: m api_key:KEY`
    re.IGNORECASE | re.MULTILINE,
)
_WORKER_LEVELS = ("", "context_servers", "generation_servers", "mixed_servers", "instances")
_HOW_TO_WRITE = (
    "`api_key: KEY` belongs at the top level: unindented, on its own line, "
    "with a space after the colon"
)


def refuse_misplaced_secrets(settings: Mapping[str, Any]) -> None:
    """Raises ConfigError if a secret's setting is nested, or is part of another key or value.

    There it would be ignored or taken for data: the server would have no key, and `baton check`
    would print the secret.
    """
    pending: list[tuple[object, Any]] = [("", settings)]  # each item with the key that it is under
    seen: set[int] = set()  # aliases can make a small file a huge tree
    while pending:
        parent, item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, str) and _EMBEDDED_SECRET.search(item):
            message = f"a secret's setting has become part of other text. {_HOW_TO_WRITE}"
            if "{" in item:
                message += ". A template that really has such a line can be given as a file"
            raise error_at(item, message)
        if isinstance(item, list | tuple):
            pending.extend((parent, entry) for entry in item)
        if not isinstance(item, Mapping):
            continue
        for key, value in item.items():
            if item is not settings and _resembles(key, ["api_key", "baton_api_key"]):
                raise error_at(key, f"the API key is inside another setting. {_HOW_TO_WRITE}")
            if key in SECRET_KEYS and parent not in _WORKER_LEVELS:
                raise error_at(key, f"{key} is inside another setting; unindent it")
            if key != "api_key":
                pending.extend([(parent, key), (key, value)])


def is_safe_to_print(key: object, value: object, known_keys: Iterable[str]) -> bool:
    """Returns whether an unknown key is surely a name, so that an error may quote it.

    YAML can take a secret for a key, as in `{api_key, SECRET}`.
    """
    if not isinstance(key, str) or not re.fullmatch(r"[A-Za-z][\w-]{0,63}", key):
        return False
    secret_name = re.match(_SECRET_NAME, key, re.IGNORECASE)
    # `api_keys` and `api_key_file` are names, but `api_keySECRET` lacks its colon.
    if secret_name and not re.fullmatch(r"s?|_[a-z]+", key[secret_name.end() :]):
        return False
    return value is not None or _resembles(key, known_keys)


def _resembles(key: object, names: Iterable[str]) -> bool:
    if not isinstance(key, str):
        return False
    return bool(difflib.get_close_matches(key.lower(), names, n=1, cutoff=0.8))
