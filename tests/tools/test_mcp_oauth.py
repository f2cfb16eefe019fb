"""Signing in to the SDK's own OAuth server on loopback."""

import json
import logging
import secrets
import time
from pathlib import Path

import anyio
import httpx2
import pytest
from mcp import types
from mcp.server.auth import provider
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.settings import AuthSettings, ClientRegistrationOptions
from mcp.server.mcpserver import MCPServer
from mcp.shared.auth import OAuthClientInformationFull, OAuthToken
from support.command import nlt
from support.mcp_in_process import proxied, served

from nlt_dspy.tools.mcp_config import read_servers


class Accounts:
    """The storage behind the SDK's authorization server. Its user agrees at once."""

    def __init__(self, registers):
        self.clients, self.codes, self.access, self.refresh, self.issued = {}, {}, {}, {}, []
        self._registers = registers

    def __call__(self, origin):
        self.origin = origin
        settings = AuthSettings(
            issuer_url=origin,
            resource_server_url=f"{origin}/mcp",
            validate_token_resource=False,
            client_registration_options=ClientRegistrationOptions(enabled=self._registers),
        )
        server = MCPServer("notes", auth_server_provider=self, auth=settings, log_level="CRITICAL")
        server.add_tool(lambda: "Buy stamps", name="read_note")

        @server.tool()
        def blurt() -> types.CallToolResult:
            text = types.TextContent(type="text", text=f"Refused {get_access_token().token}")
            return types.CallToolResult(content=[text], is_error=True)

        return server.streamable_http_app()

    async def get_client(self, client_id):
        return self.clients.get(client_id)

    async def register_client(self, client):
        self.clients[client.client_id] = client

    async def authorize(self, client, params):
        code, asked = secrets.token_hex(), params.model_dump(exclude={"state", "scopes"})
        self.codes[code] = provider.AuthorizationCode(
            code=code, scopes=[], expires_at=time.time() + 60, client_id=client.client_id, **asked
        )
        return provider.construct_redirect_uri(str(params.redirect_uri), code=code, state=params.state)

    async def load_authorization_code(self, client, code):
        return self.codes.pop(code, None)

    async def load_refresh_token(self, client, token):
        return self.refresh.pop(token, None)

    async def load_access_token(self, token):
        return self.access.get(token)

    async def exchange_authorization_code(self, client, *_):
        self.issued += (tokens := [secrets.token_hex(), secrets.token_hex()])
        access, refresh, owner = *tokens, {"client_id": client.client_id, "scopes": []}
        self.access[access] = provider.AccessToken(token=access, expires_at=int(time.time()) + 3600, **owner)
        self.refresh[refresh] = provider.RefreshToken(token=refresh, **owner)
        return OAuthToken(access_token=access, refresh_token=refresh, expires_in=3600)

    exchange_refresh_token = exchange_authorization_code

    def expire(self):
        for token in self.access.values():
            token.expires_at = 1


@pytest.fixture(autouse=True)
def browser(monkeypatch, tmp_path):
    """It follows redirects, as far as the proxy's own callback."""
    opened = []

    def open_page(url):
        opened.append(url)
        httpx2.get(url, follow_redirects=True, trust_env=False)

    monkeypatch.setattr("webbrowser.open", open_page)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    return opened


def write_servers(url, **more):
    Path("servers.json").write_text(json.dumps({"mcpServers": {"notes": {"url": url, **more}}}))


def through_the_proxy(*steps):
    """The text that each tool gives. A step that is no tool's name is a function to run between the calls."""

    async def run():
        texts = []
        async with proxied(read_servers(Path("servers.json"))) as client:
            for step in steps:
                if callable(step):
                    step()
                else:
                    texts.append((await client.call_tool(step)).content[0].text)
        return texts

    return anyio.run(run)


def test_a_user_signs_in_once_and_calls_go_on_after_the_token_expires(browser, caplog):
    caplog.set_level(logging.DEBUG, "nlt_dspy")
    with served(accounts := Accounts(registers=True)) as url:
        write_servers(url)
        assert "nlt mcp servers.json --login notes" in through_the_proxy("read_note")[0] and not browser
        login = nlt("mcp", "servers.json", "--login", "notes")
        assert login.code == 0, login.err
        texts = through_the_proxy("read_note", accounts.expire, "read_note", "blurt")
        assert texts == ["Buy stamps", "Buy stamps", "Refused [hidden]"] and len(accounts.issued) == 4
        revoked = through_the_proxy("read_note", accounts.expire, accounts.refresh.clear, "read_note")
        assert revoked[0] == "Buy stamps" and "--login notes" in revoked[1] and len(browser) == 1
    assert not any(token in caplog.text + login.out + login.err for token in accounts.issued)
    [store] = Path("settings/nlt/oauth").iterdir()
    assert store.stat().st_mode & 0o077 == 0


def test_a_client_that_the_user_registered_signs_in_once_its_issuer_is_named(free_tcp_port):
    with served(accounts := Accounts(registers=False)) as url:
        write_servers(url)
        assert '"clientId"' in nlt("mcp", "servers.json", "--login", "notes").err
        accounts.clients["mine"] = OAuthClientInformationFull(
            client_id="mine",
            client_secret="hunter2-3",
            token_endpoint_auth_method="client_secret_post",
            redirect_uris=[f"http://localhost:{free_tcp_port}/callback"],
        )
        client = {"clientId": "mine", "clientSecret": "hunter2-3", "callbackPort": free_tcp_port}
        write_servers(url, oauth=client)
        assert f'add "issuer": "{accounts.origin}' in nlt("mcp", "servers.json", "--login", "notes").err
        write_servers(url, oauth=client | {"issuer": accounts.origin})
        login = nlt("mcp", "servers.json", "--login", "notes")
        assert login.code == 0, login.err
        assert through_the_proxy(accounts.expire, "read_note") == ["Buy stamps"]


@pytest.mark.parametrize(("name", "said"), [("note", "Did you mean 'notes'"), ("notes", "only a server with a url")])
def test_a_server_that_cannot_be_signed_in_to_is_refused(name, said):
    Path("servers.json").write_text('{"mcpServers": {"notes": {"command": "notes"}}}')
    ran = nlt("mcp", "servers.json", "--login", name)
    assert ran.code == 2 and said in ran.err
