import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support.command import ROOT

import nlt_dspy as nlt

pytestmark = pytest.mark.slow
SERVER = [sys.executable, str(ROOT / "tests" / "support" / "mcp_server.py")]


@contextmanager
def web_server(kind, port=0):
    with subprocess.Popen([*SERVER, "weather", kind, str(port)], stdout=subprocess.PIPE) as server:
        try:
            yield int(server.stdout.readline())
        finally:
            server.kill()


def test_an_sse_server_is_reached_with_its_hints_and_structured_content():
    with web_server("sse") as port, nlt.mcp_tools(f"http://127.0.0.1:{port}/sse") as tools:
        picture = next(tool for tool in tools if tool.name == "radar_picture")
        assert picture.read_only and picture.function() == '[image]\nTaken at 12\n{"hour": 12}'


def test_a_failed_request_does_not_end_the_connection():
    first = web_server("http")
    port = first.__enter__()
    with nlt.mcp_tools(f"http://127.0.0.1:{port}/mcp") as (process_id, *_):
        before = process_id.function()
        first.__exit__(None, None, None)
        with pytest.raises(nlt.NltError):
            process_id.function()
        with web_server("http", port):
            assert process_id.function() != before


def test_a_server_that_hangs_is_given_up_on_and_started_again():
    with nlt.mcp_tools([*SERVER, "mail"], timeout=1) as (process_id, _):
        os.kill(before := int(process_id.function()), signal.SIGSTOP)
        with pytest.raises(nlt.NltError, match="no answer for 1 seconds"):
            process_id.function()
        for _ in range(20):
            try:
                assert int(process_id.function()) != before
                return
            except nlt.NltError:
                continue
        pytest.fail("It was not started again.")
