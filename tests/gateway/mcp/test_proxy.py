"""The SDK's own client drives `nlt mcp`, which stands in front of three real servers."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import anyio
import httpx2
import pytest
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError
from support.command import NLT, ROOT, nlt

from nlt_dspy import Selector, lab

pytestmark = [pytest.mark.model, pytest.mark.slow]
SERVER = str(ROOT / "tests" / "support" / "mcp_server.py")
SECRET, TOKEN = "sk-live-0123456789", "a-long-token"
FORECAST = "The weather forecast for a city: rain, sun and temperature."


def eventually(check):
    deadline = time.monotonic() + 60
    while not (found := check()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def write_config(folder, **servers):
    (folder / "servers.json").write_text(json.dumps({"mcpServers": servers}))
    return str(folder / "servers.json")


@pytest.fixture(scope="module", params=["stdio", "http"])
def proxy(request, tmp_path_factory):
    """The client speaks the older protocol on stdio, and the newest on HTTP."""
    folder, notices = tmp_path_factory.mktemp("proxy"), []
    servers = {
        name: {"command": sys.executable, "args": [SERVER, name], "env": {"API_KEY": SECRET}}
        for name in ("weather", "files", "mail")
    }
    config = write_config(folder, **servers, broken={"command": "./no-such-server"})
    program = Selector([{"name": "forecast", "description": FORECAST, "always": True}], lm="none").program
    program.but(descriptions={"forecast": "Tuned words."}).save(folder / "program.json")
    log, errors = folder / "searches.jsonl", folder / "stderr"
    arguments = ["mcp", config, "--program", str(folder / "program.json"), "--chat-log", str(log)]

    async def notice(message):
        notices.append(message.method)

    with start_blocking_portal() as portal, ExitStack() as stack:
        stderr, url = stack.enter_context(errors.open("w")), None
        if request.param == "stdio":
            transport = stdio_client(StdioServerParameters(command=NLT, args=arguments, env=dict(os.environ)), stderr)
        else:
            env = os.environ | {"NLT_TOKEN": TOKEN}
            process = stack.enter_context(subprocess.Popen([NLT, *arguments, "--port", "0"], stderr=stderr, env=env))
            stack.callback(process.terminate)
            url = eventually(lambda: [word for word in errors.read_text().split() if word.endswith("/mcp")])[0]
            http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60)
            transport = streamable_http_client(url, http_client=http)
        client = Client(transport, mode="auto" if url else "legacy", message_handler=notice, cache=None)
        stack.enter_context(portal.wrap_async_context_manager(client))

        def use(tool, **arguments):
            return portal.call(client.call_tool, tool, arguments)

        def call(name, **arguments):
            return use("call_tool", name=name, arguments=arguments)

        def find(query):
            return [tool["name"] for tool in use("find_tools", query=query).structured_content["tools"]]

        def pid(server):
            return int(call(f"{server}__process_id").content[0].text)

        eventually(lambda: errors.read_text().count(" tools.") == len(servers))
        run = portal.call
        yield SimpleNamespace(
            client=client, run=run, use=use, call=call, find=find, pid=pid, url=url, log=log, errors=errors,
            notices=notices,
        )  # fmt: skip
        children = [pid(name) for name in servers]
    eventually(lambda: not any(map(is_alive, children)))
    assert SECRET not in errors.read_text() + log.read_text() and "Traceback" not in errors.read_text()


def test_it_lists_its_own_tools_and_the_core_with_tuned_descriptions(proxy):
    tools = proxy.run(proxy.client.list_tools).tools
    hints = {tool.name: tool.annotations.read_only_hint for tool in tools}
    assert hints == {"find_tools": True, "call_tool": False, "call_read_only_tool": True, "forecast": True}
    assert tools[-1].description == "Tuned words."
    assert proxy.use("forecast", city="Porto").structured_content == {"city": "Porto", "days": 1}


def test_a_search_gives_definitions_and_names_the_server_that_did_not_start(proxy):
    found = proxy.use("find_tools", query="weather forecast", top=1).structured_content
    [tool], [outage] = found["tools"], found["unavailable"]
    assert (tool["name"], tool["description"]) == ("forecast", "Tuned words.")
    assert tool["inputSchema"]["required"] == ["city"] and tool["annotations"]["readOnlyHint"]
    assert "'broken'" in outage and "'broken' is not available" in proxy.errors.read_text()


def test_a_poor_fit_is_given_with_a_note(proxy):
    poor = proxy.use("find_tools", query="post a parcel to Priya").structured_content
    assert "send_email" in [tool["name"] for tool in poor["tools"]] and "may not fit" in poor["note"]
    assert "note" not in proxy.use("find_tools", query="send an email").structured_content


def test_a_shared_name_gets_its_servers_name(proxy):
    assert len({proxy.pid(name) for name in ("weather", "files", "mail")}) == 3
    assert "files__process_id" in proxy.call("process_id").content[0].text


def test_the_tool_for_reading_runs_nothing_that_may_write(proxy, tmp_path):
    (file := tmp_path / "kept").touch()
    refused = proxy.use("call_read_only_tool", name="delete_file", arguments={"path": str(file)})
    assert refused.is_error and file.exists()
    assert not proxy.use("call_read_only_tool", name="radar_picture").is_error
    assert not proxy.call("delete_file", path=str(file)).is_error and not file.exists()


@pytest.mark.parametrize(
    ("name", "arguments", "advice"),
    [
        ("forecast", {}, "'city' is a required"),
        ("forecast", {"city": "Porto", "days": "many"}, "days: 'many' is not of type 'integer'"),
        ("forecast", {"city": "Porto", "dayz": 2}, "'dayz' was unexpected"),
        ("forcast", {}, "Did you mean 'forecast'?"),
    ],
)
def test_a_wrong_call_is_told_what_to_mend(proxy, name, arguments, advice):
    result = proxy.call(name, **arguments)
    assert result.is_error and advice in result.content[0].text


def test_pictures_and_structured_content_pass_whole(proxy):
    result = proxy.call("radar_picture")
    assert (result.content[0].data, result.content[1].text) == ("aGk=", "Taken at 12")
    assert result.structured_content == {"hour": 12} and result.meta["dish"] == 3


def test_errors_pass_whole_but_for_secrets(proxy):
    result = proxy.call("sign_in")
    assert result.is_error and result.content[0].text == "[hidden] is wrong"
    with pytest.raises(MCPError) as raised:
        proxy.call("sign_in", hard=True)
    assert (raised.value.code, raised.value.data) == (-32043, {"key": "[hidden]"})
    assert "[files] Starting with the key [hidden]" in proxy.errors.read_text()


def test_progress_comes_back_and_cancelling_reaches_the_server(proxy, tmp_path):
    marker, reports = tmp_path / "marker", []

    async def cancel_at_first_report():
        async def on_progress(*report):
            reports.append(report)
            scope.cancel()

        with anyio.move_on_after(30) as scope:
            call = {"name": "back_up", "arguments": {"marker": str(marker)}}
            await proxy.client.call_tool("call_tool", call, progress_callback=on_progress)

    proxy.run(cancel_at_first_report)
    assert reports == [(1, 4, "Begun")] and eventually(marker.exists)


def test_resources_and_prompts_pass(proxy):
    client, run = proxy.client, proxy.run
    assert [item.uri for item in run(client.list_resources).resources][1] == "files://readme"
    assert len(run(client.list_resource_templates).resource_templates) == 3
    assert run(client.read_resource, "files://readme").contents[0].text == "About files"
    assert run(client.read_resource, "mail://pages/7").contents[0].text == "Page 7 of mail"
    assert "mail__greeting" in [prompt.name for prompt in run(client.list_prompts).prompts]
    assert run(client.get_prompt, "mail__greeting", {"who": "Ana"}).messages[0].content.text == "mail greets Ana"
    with pytest.raises(MCPError):
        run(client.read_resource, "nowhere://else")


def test_a_new_tool_is_found_and_the_client_is_told(proxy):
    async def install():
        async with proxy.client.listen(tools_list_changed=True) as events:
            await proxy.client.call_tool("call_tool", {"name": "install_plugin"})
            with anyio.fail_after(30):
                await anext(aiter(events))

    proxy.notices.clear()
    if proxy.url:
        proxy.run(install)
    else:
        proxy.call("install_plugin")
        eventually(lambda: "notifications/tools/list_changed" in proxy.notices)
    eventually(lambda: "compress_folder" in proxy.find("zip a folder"))


def test_a_killed_server_takes_only_its_own_tools_is_named_and_comes_back(proxy):
    before = proxy.pid("mail")
    os.kill(before, signal.SIGKILL)
    eventually(lambda: "'mail' is not available" in proxy.errors.read_text())
    assert not proxy.call("forecast", city="Porto").is_error
    eventually(lambda: "send_email" in proxy.find("send an email"))
    assert proxy.pid("mail") != before


def test_the_log_pairs_a_search_with_its_call_and_starts_a_task(proxy):
    proxy.find("picture from the radar")
    proxy.find("write an email to a friend")
    proxy.call("radar_picture")
    proxy.call("send_email", to="ana@example.com")
    pairs = [(row.message, *row.tools) for row in lab.read_data(proxy.log)[-2:]]
    assert "send_email" in json.loads(proxy.log.read_text().splitlines()[-1])["searches"][0]["found"]
    assert pairs == [("picture from the radar", "radar_picture"), ("write an email to a friend", "send_email")]
    assert nlt("init", "mine", "--from", proxy.log).code == 0
    assert "read_only: true" in Path("mine/task.yaml").read_text()


def test_http_needs_the_token_and_refuses_other_sites(proxy):
    if proxy.url is None:
        pytest.skip("stdio has no token")
    assert httpx2.post(proxy.url, json={}).status_code == 401
    headers = {"Authorization": f"Bearer {TOKEN}", "Origin": "https://example.com"}
    assert httpx2.post(proxy.url, json={}, headers=headers).status_code == 403


def test_a_client_of_the_older_protocol_is_served_over_http(proxy):
    async def forecast():
        http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {TOKEN}"}, timeout=60)
        async with http, Client(streamable_http_client(proxy.url, http_client=http), mode="legacy") as client:
            assert client.server_capabilities.tools.list_changed
            await client.call_tool("find_tools", {"query": "weather"})
            return await client.call_tool("forecast", {"city": "Faro"})

    if proxy.url is None:
        pytest.skip("the client on stdio speaks it already")
    assert proxy.run(forecast).structured_content["city"] == "Faro"


def test_a_client_that_never_reads_stderr_is_served(tmp_path):
    chatter = f"yes {'x' * 200} | head -n 5000 >&2; exec {sys.executable} {SERVER} mail"
    config = write_config(tmp_path, mail={"command": "sh", "args": ["-c", chatter]})

    async def send(stderr):
        parameters = StdioServerParameters(command=NLT, args=["mcp", config], env=dict(os.environ))
        with anyio.fail_after(120):
            async with Client(stdio_client(parameters, stderr), mode="legacy") as client:
                while (result := await client.call_tool("send_email", {"to": "Ana"})).is_error:
                    await anyio.sleep(0.1)
                return result.content[0].text

    reading, writing = os.pipe()
    with os.fdopen(reading), os.fdopen(writing, "w") as stderr:
        assert anyio.run(send, stderr) == "Sent to Ana"


def test_a_server_that_hangs_ends_with_a_killed_proxy(tmp_path):
    script = f"trap '' TERM; echo $$ > {tmp_path}/pid; exec sleep 120"
    config = write_config(tmp_path, stuck={"command": "sh", "args": ["-c", script]})
    with subprocess.Popen([NLT, "mcp", config], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            child = int(eventually(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text()))
        finally:
            process.kill()
        assert process.stdout.read() == b""
    try:
        eventually(lambda: not is_alive(child))
    finally:
        with suppress(ProcessLookupError):
            if is_alive(child):
                os.kill(child, signal.SIGKILL)
