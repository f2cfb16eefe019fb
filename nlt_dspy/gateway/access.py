"""The bearer token, as the HTTP service and the MCP proxy both ask for it."""

import hmac
import os
import secrets
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from typer import get_app_dir

from nlt_dspy.errors import InputError
from nlt_dspy.files import make_folder

TOKEN_NEEDED = "Send the header Authorization: Bearer TOKEN. The server said where its token is when it started."
# A caller that brings its own key for the upstream has no room for the token in the usual headers, and takes the first.
_TOKEN_HEADERS = ("x-nlt-token", "x-api-key", "api-key")


def given_token() -> str | None:
    return os.environ.get("NLT_TOKEN", "").strip() or None


def stored_token(tell: Callable[[str], None]) -> str:
    """This account's own token, made on first use. Any local account can reach a port on loopback."""
    path = Path(get_app_dir("nlt")) / "token"
    try:
        if not path.exists():
            make_folder(path.parent, private=True)
            # A link never replaces a file, so two servers that start together end up with one token.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as scratch, suppress(FileExistsError):
                print(secrets.token_urlsafe(32), file=scratch, flush=True)
                os.link(scratch.name, path)
        token, is_shared = path.read_text("ascii").strip(), os.name == "posix" and path.stat().st_mode & 0o077
    except (OSError, UnicodeError) as error:
        raise InputError(f"{path}: no token can be kept here ({error}). Set NLT_TOKEN instead.") from None
    if is_shared or not token:
        raise InputError(f"{path}: this token is empty, or others can read it. Delete the file to get a new one.")
    tell(f"Callers need the token in {path}, as their API key or in the header Authorization: Bearer TOKEN.")
    return token


def has_token(headers: Mapping[str, str], token: str) -> bool:
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = [bearer if scheme.lower() == "bearer" else "", *(headers.get(name, "") for name in _TOKEN_HEADERS)]
    return any(hmac.compare_digest(value.strip().encode("latin-1"), token.encode()) for value in given)
