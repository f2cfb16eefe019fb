"""Signing in to an MCP server with OAuth. The SDK runs the flow, and stores and refreshes the tokens."""

import shlex
from pathlib import Path
from typing import Any

import httpx2
from mcp.client import oauth
from typer import get_app_dir

from nlt_dspy.errors import InputError, NltError
from nlt_dspy.tools.mcp_config import ServerConfig

_PROBE_SECONDS = 20


async def stored_auth(config: ServerConfig) -> Any:
    """None unless the user has signed in to this server. It never opens a browser, since nobody may be there."""
    if has_key(config) or not _folder().is_dir():
        return None
    tokens = await _auth(config).get_tokens()
    return tokens and _auth(config, tokens.authorization_server.issuer)


async def sign_in(config: ServerConfig) -> None:
    where = f"{config.file}, server {config.name!r}"
    if config.problem:
        raise InputError(f"{where}: {config.problem}.")
    if not config.url or has_key(config):
        raise InputError(f"{where}: only a server with a url, and with no Authorization header, can be signed in to.")
    try:
        issuer = await _issuer(config, where)
        await oauth.authorize_in_browser(_auth(config, issuer), await _challenge(config))
    except oauth.PreRegistrationRequiredError as error:
        raise InputError(
            f"{where}: {error.issuer} lets no client register itself. Register one there, with the redirect address "
            'http://localhost:PORT/callback, and add "oauth": {"clientId": "...", "callbackPort": PORT}.'
        ) from None
    except (oauth.OAuthError, httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
        raise NltError(config.secrets.hide(f"{where}: the sign-in failed. {error or type(error).__name__}")) from None


def has_key(config: ServerConfig) -> bool:
    return "authorization" in map(str.lower, config.headers)


def how_to_sign_in(config: ServerConfig) -> str:
    return f"sign in with: {shlex.join(['nlt', 'mcp', config.file, '--login', config.name])}"


async def _challenge(config: ServerConfig) -> Any:
    """A refusal says where the server's OAuth metadata is. Without one, the SDK looks in the usual places."""
    ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
    async with (
        httpx2.AsyncClient(headers=config.headers, timeout=_PROBE_SECONDS) as http,
        http.stream("POST", config.url, json=ping) as response,
    ):
        return oauth.Challenge.from_response(response, config.url)


async def _issuer(config: ServerConfig, where: str) -> str:
    """That of a client which the user registered. The server alone may not say who is sent that client's secret."""
    client = config.oauth
    if client.issuer or not client.client_id:
        return client.issuer
    issuer = (await _auth(config).discover()).authorization_server.issuer
    if client.client_secret:
        raise InputError(f'{where}: if the clientSecret is from {issuer}, add "issuer": "{issuer}" beside it.')
    return issuer


def _auth(config: ServerConfig, issuer: str = "") -> Any:
    client, settings = config.oauth, dict[str, Any]()
    if client.client_id and issuer:
        settings["client"] = oauth.RegisteredClient(
            issuer=client.issuer or issuer, client_id=client.client_id, client_secret=client.client_secret or None
        )
    if client.callback_port:
        settings["redirect_uri"] = f"http://localhost:{client.callback_port}/callback"
        settings["allow_fixed_redirect_uri"] = True
    # Only its owner can read the store's file. A key that lay beside it would add nothing.
    store = oauth.FileOAuthStore(_folder(), encryption_key=None)
    by_url = {config.url: oauth.ServerSettings(scopes=client.scopes, **settings)}
    return oauth.OAuthApp("nlt", store=store, server_settings=by_url).auth(config.url, user_id="local")


def _folder() -> Path:
    return Path(get_app_dir("nlt")) / "oauth"
