import json
from pathlib import Path

import pytest
from mcp import types

from nlt_dspy import InputError
from nlt_dspy.tools.mcp import as_tool, public_names
from nlt_dspy.tools.mcp_config import ServerConfig, lists_servers, read_servers, switched_on

ENTRY = '{"notes": {"command": "npx", "args": ["-y", "notes"]}}'


def read(text, name="servers.json", encoding="utf-8"):
    (path := Path(name)).parent.mkdir(exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps({"mcpServers": text}), encoding)
    return read_servers(path)


@pytest.mark.parametrize(
    "text",
    [
        f'{{"mcpServers": {ENTRY}, "preferences": {{}}}}',
        f'{{"inputs": [], "servers": {ENTRY}}}',
        f'{{"editor.tabSize": 2, "mcp": {{"servers": {ENTRY}}}}}',
        f'// Mine\n{{"mcpServers": {ENTRY}, /* more to come */ }}',
        '{"mcpServers": {"notes": {"type": "stdio", "command": "npx -y notes", "autoApprove": []}}}',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_clients_form_gives_the_same_server(text, encoding):
    expected = ServerConfig(name="notes", file="servers.json", command="npx", args=["-y", "notes"])
    assert read(text, encoding=encoding) == [expected]
    assert lists_servers(Path("servers.json"))


def test_an_openapi_file_lists_no_mcp_servers():
    Path("api.json").write_text('{"openapi": "3.1.0", "servers": [{"url": "/"}], "externalDocs": {"url": "/docs"}}')
    assert not lists_servers(Path("api.json"))


def test_servers_that_are_off_and_the_proxy_itself_are_left_out():
    off = {"a": {"command": "a", "disabled": True}, "b": {"command": "b", "enabled": False}}
    proxy = {"nlt": {"command": "nlt", "args": ["mcp", "servers.json"]}}
    assert [server.name for server in read(off | proxy | {"c": {"command": "c", "disabled": False}})] == ["c"]


def test_lists_beside_the_servers_switch_them_too():
    servers = {"mcpServers": {name: {"command": name} for name in "abc"}}
    claude = servers | {"projects": {str(Path.cwd()): {"disabledMcpServers": ["a", "c"]}}}
    gemini = servers | {"mcp": {"allowed": ["a", "b"], "excluded": ["a"]}}
    assert [server.name for file in (claude, gemini) for server in read(json.dumps(file))] == ["b", "b"]
    with pytest.raises(InputError, match="excluded must be a list"):
        read(json.dumps(servers | {"mcp": {"excluded": "a"}}))


@pytest.mark.parametrize(
    ("lists", "kept", "said"),
    [
        ({"mcp": {"excluded": ["githbu"]}}, ["notes"], "excluded has 'githbu'.*left out: github"),
        ({"disabledMcpServers": ["gone"]}, ["github", "notes"], "disabledMcpServers has 'gone'"),
        ({"mcp": {"allowed": ["notes", "githbu"]}}, ["notes"], "allowed has 'githbu'.*Did you mean 'github'"),
    ],
)
def test_a_misspelt_server_in_such_a_list_is_named_and_stays_off(lists, kept, said):
    servers = {"mcpServers": {name: {"command": name} for name in ("github", "notes")}}
    with pytest.warns(UserWarning, match=f"servers.json: {said}"):
        assert [server.name for server in read(json.dumps(servers | lists))] == kept


def test_variables_are_filled_in(monkeypatch):
    monkeypatch.setenv("MY_KEY", "abc")
    Path(".env").write_text("FROM_FILE='x y'\n")
    args = ["${MY_KEY}", "${env:MY_KEY}", "${input:my-key}", "${UNSET:-else}", "${workspaceFolder}", 8]
    entry = {"command": "a", "args": args, "env": {"ON": True, "PORT": 1}, "envFile": "${workspaceFolder}/.env"}
    [server] = read({"a": entry}, ".vscode/mcp.json")
    assert server.args == ["abc", "abc", "abc", "else", str(Path.cwd()), "8"]
    assert server.env == {"FROM_FILE": "x y", "ON": "true", "PORT": "1"}


def test_a_missing_variable_stops_only_its_server():
    first, second = read({"a": {"command": "a", "env": {"KEY": "${UNSET}"}}, "b": {"command": "b"}})
    assert "UNSET" in first.problem and not second.problem


def test_urls_timeouts_and_lists_of_tools_are_read():
    entry = {
        "type": "streamable-http",
        "serverUrl": "http://127.0.0.1/mcp",
        "timeout": "30000",
        "disabledTools": ["rm"],
    }
    [server] = read({"a": entry})
    assert (server.url, server.transport, server.timeout) == ("http://127.0.0.1/mcp", "http", 30)
    assert switched_on(["ls", "rm"], server.tool_lists) == ({"ls"}, [])


def test_codexs_file_is_read(monkeypatch):
    monkeypatch.setenv("MY_KEY", "hunter2")
    text = """
        model = "any"
        [mcp_servers.notes]
        command = "npx"
        env_vars = ["MY_KEY", "UNSET"]
        enabled_tools = ["ls", "rm"]
        disabled_tools = ["rm"]
        startup_timeout_sec = 20
        tool_timeout_sec = 1800
        tools.ls.approval_mode = "approve"
        [mcp_servers.web]
        url = "http://127.0.0.1/mcp"
        bearer_token_env_var = "MY_KEY"
        scopes = ["read"]
        http_headers = { X-Team = "red" }
        env_http_headers = { X-Key = "MY_KEY", X-Other = "UNSET" }
        [mcp_servers.off]
        command = "off"
        enabled = false
    """
    notes, web = read(text, "config.toml")
    assert (notes.env, notes.timeout) == ({"MY_KEY": "hunter2"}, 1800)
    assert switched_on(["ls", "rm", "mv"], notes.tool_lists)[0] == {"ls"}
    assert web.headers == {"X-Team": "red", "X-Key": "hunter2", "Authorization": "Bearer hunter2"}
    assert web.oauth.scopes == ["read"] and lists_servers(Path("config.toml"))
    with pytest.raises(InputError, match=r"config\.toml: not valid TOML.*line 1"):
        read("[mcp_servers.notes\n", "config.toml")


@pytest.mark.parametrize("switch", [{"disabled": "yes"}, {"disabled": 1}, {"enabled": "no"}, {"Enabled": "off"}])
def test_a_switch_is_read_however_it_is_spelt(switch):
    assert [server.name for server in read({"a": {"command": "a", **switch}, "b": {"command": "b"}})] == ["b"]


@pytest.mark.parametrize(
    "switch",
    [
        {"disabled": "for now"},
        {"enabled": []},
        {"disbled": True},
        {"disabledTool": ["rm"]},
        {"blockedTools": ["rm"]},
        {"isActive": False},
        {"deny": ["rm"]},
        {"tools": {"rm": {"disable": True}}},
        {"disabledTools": ["rm"], "disabled_tools": []},
    ],
)
def test_a_switch_that_is_not_understood_keeps_its_server_off_and_is_named(switch):
    first, second = read({"a": {"command": "a", **switch}, "b": {"command": "b"}})
    assert "stays off" in first.problem and repr(next(iter(switch))) in first.problem and not second.problem


@pytest.mark.parametrize(
    ("lists", "offered", "named"),
    [
        ({"disabledTools": ["list"], "excludeTools": ["delete_file"]}, {"delete_row"}, None),
        ({"excludeTools": ["delete_*"]}, {"list"}, None),
        ({"excludeTools": ["DEL*"]}, {"list"}, None),
        ({"includeTools": ["list", "delete_row"], "enabledTools": ["list"]}, {"list"}, None),
        ({"excludeTools": ["DeleteFiel"]}, {"list", "delete_row"}, "DeleteFiel"),
        ({"disabledTools": ["gone"]}, {"list", "delete_file", "delete_row"}, "gone"),
        ({"includeTools": ["lsit"]}, set(), "lsit"),
    ],
)
def test_all_lists_of_tools_apply_and_a_name_that_fits_none_is_reported(lists, offered, named):
    [server] = read({"a": {"command": "a", **lists}})
    kept, notes = switched_on(["list", "delete_file", "delete_row"], server.tool_lists)
    assert kept == offered and [named in note for note in notes] == ([True] if named else [])


def test_a_mistyped_key_is_named():
    with pytest.warns(UserWarning, match="'header' is not used. Did you mean 'headers'"):
        read({"a": {"url": "http://127.0.0.1/mcp", "header": {}}})


@pytest.mark.parametrize(
    ("text", "cause"),
    [({}, "lists no server"), ('{"mcpServers": {"a": {"command": "hunter2"\n"args": []}}}', "line 2")],
)
def test_a_fault_of_the_file_is_named_without_its_value(text, cause):
    with pytest.raises(InputError, match=cause) as raised:
        read(text)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("hunter2", "its entry is not"),
        ({"args": ["hunter2"]}, 'either a "command" or a "url"'),
        ({"command": "a", "disabledTools": "hunter2"}, "'disabledTools' is wrong"),
        ({"command": "a", "env": "KEY=hunter2"}, "'env' is wrong"),
        ({"command": "a 'hunter2"}, "closing quotation"),
    ],
)
def test_a_fault_of_one_entry_stops_only_its_server_and_is_named_without_its_value(entry, cause):
    first, second = read({"a": entry, "b": {"command": "b"}})
    assert cause in first.problem and "hunter2" not in first.problem and not second.problem


@pytest.mark.parametrize(
    "fields",
    [
        {"env": {"DB_PASSWORD": "hunter2-3"}},
        {"headers": {"Authorization": "Bearer hunter2-3"}},
        {"args": ["--api-key", "hunter2-3"]},
        {"args": ["--token=hunter2-3"]},
        {"args": ["--header", "Authorization: Bearer hunter2-3"]},
        {"args": ["postgres://me:hunter2-3@127.0.0.1/db"]},
        {"args": ["--header=X-Api-Key: hunter2-3"]},
        {"env": {"HEADERS": '{"Authorization": "Bearer hunter2-3", "Region": "us-east-1"}'}},
        {"env": {"DB": "Server=db;User Id=me;Password=hunter2-3;"}},
        {"url": "http://127.0.0.1/mcp?key=hunter2-3"},
    ],
)
def test_secrets_are_hidden_and_other_values_are_not(fields):
    env = {"ROOT": "/srv/shared/notes", "REGION": "us-east-1"} | fields.get("env", {})
    server = ServerConfig(name="a", **fields | {"env": env})
    assert server.secrets.hide("hunter2-3 /srv/shared/notes us-east-1") == "[hidden] /srv/shared/notes us-east-1"


def test_a_variable_with_a_secret_name_is_hidden_wherever_it_is_filled_in(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    monkeypatch.setenv("PWD", "/srv/notes")
    (server,) = read({"a": {"command": "a", "args": ["${MY_TOKEN}", "${PWD}"]}})
    assert server.secrets.hide("hunter2 /srv/notes") == "[hidden] /srv/notes"


@pytest.mark.parametrize("shown", ["hunter2/hunter2", json.dumps("BEGIN\nhunter2/hunter2\nEND"), "hunter2%2F3"])
def test_a_secret_is_hidden_line_by_line_and_when_escaped(shown):
    server = ServerConfig(name="a", env={"PRIVATE_KEY": "BEGIN\nhunter2/hunter2\nEND", "PASSWORD": "hunter2/3"})
    assert server.secrets.hide(shown).strip('"') == "[hidden]"


def test_a_schema_keeps_no_secret_and_still_checks_the_same_values():
    server = ServerConfig(name="a", env={"KEY": "hunter2", "PROJECT": "the-long-project"})
    properties = {"key": {"default": "hunter2"}, "title": {"enum": ["the-long-project"]}}
    tool = as_tool(types.Tool(name="t", input_schema={"type": "object", "properties": properties}), "t", server)
    assert tool.parameters["properties"] == properties | {"key": {"default": "[hidden]"}}


def test_no_two_tools_get_one_name():
    listed = [("my files", "read"), ("my_files", "read"), ("web", "fetch"), ("web", "call_tool")]
    assert public_names(listed, ["call_tool"]) == ["my_files__read", "my_files__read_", "fetch", "web__call_tool"]
