"""Chooses the API key for the server that is measured, so that none gets another server's key."""

import os
from contextlib import suppress

from yarl import URL

from baton.credentials import API_KEY_VARIABLE
from baton.proxies import is_this_machine
from orchestrator.cli.bench.endpoint import parse_api_url

_OPENAI_URL = "https://api.openai.com/v1"


def key_from_environment(url: str) -> str | None:
    """Returns the environment's key for the server at `url`, if it has one for that server.

    OPENAI_API_KEY is for the server that OpenAI's own client would call, and BATON_API_KEY is for
    one on this machine.
    """
    server = URL(parse_api_url(url))
    openai_key = os.environ.get("OPENAI_API_KEY")
    if openai_key and _is_openai_base_url(server):
        return openai_key
    baton_key = os.environ.get(API_KEY_VARIABLE)
    if baton_key and is_this_machine(server.host or ""):
        return baton_key
    return None


def _is_openai_base_url(server: URL) -> bool:
    with suppress(ValueError):
        base = URL(os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL)
        return (server.scheme, server.host, server.port) == (base.scheme, base.host, base.port)
    return False
