"""A server's address, as people give it."""

import ipaddress
import os
import warnings
from urllib.parse import urlsplit

from nlt_dspy.errors import InputError

_UNDER_V1 = ("ollama", "ollama_chat", "anthropic")
_OLLAMA_PORT = 11434


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def api_address(given: str, provider: str = "") -> str:
    try:
        parts = urlsplit(given := given.strip())
        port = parts.port
    except ValueError:
        parts = None
    if parts is None or parts.scheme not in ("http", "https") or not parts.hostname:
        raise InputError(f"The API base {given!r} is no URL. Write it like http://127.0.0.1:8000/v1")
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/messages")
    if provider == "typesafe":  # DSPy adds /v1/systemone.
        path = path.removesuffix("/systemone").removesuffix("/v1")
    elif provider in _UNDER_V1 or (not path and (port == _OLLAMA_PORT or parts.hostname == "api.anthropic.com")):
        path = path.removesuffix("/v1") + "/v1"
    return parts._replace(path=path).geturl()


def key_variables(provider: str) -> list[str]:
    """Those that are set, and may hold this provider's key. The names are loose: together_ai reads TOGETHER_API_KEY."""
    stem = provider.partition("_")[0].upper()
    stems = (stem, "GOOGLE") if stem == "GEMINI" else stem
    return [name for name, key in os.environ.items() if key and name.startswith(stems) and name.endswith("_KEY")]


def warn_if_exposed(address: str, provider: str) -> None:
    parts = urlsplit(address)
    if parts.scheme != "http" or is_loopback(parts.hostname or ""):
        return
    for variable in (name for name in key_variables(provider) if name.endswith("_API_KEY")):
        warnings.warn(
            f"The key in {variable} will go to {parts.hostname} over plain HTTP, where others can read it. "
            f"Use https, or unset {variable} if that server needs no key.",
            stacklevel=2,
        )
