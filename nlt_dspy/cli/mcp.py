"""nlt mcp"""

import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, get_app_dir

import nlt_dspy as nlt
from nlt_dspy.cli import options
from nlt_dspy.cli.output import tell
from nlt_dspy.cli.serve import listen
from nlt_dspy.errors import InputError, suggest
from nlt_dspy.extras import require

if TYPE_CHECKING:
    from nlt_dspy.tools.mcp_config import ServerConfig

_HOST = "127.0.0.1"
_ABOVE = "NLT_MCP_ABOVE"  # The files of the proxies that started this one.


def mcp(
    config: Annotated[Path, Argument(help="A file of servers, as Claude, Cursor, VS Code or Codex write it.")],
    program: Annotated[
        str | None, Option(metavar="FILE", help="A compiled program, for its search, core and descriptions.")
    ] = None,
    port: Annotated[
        int | None, Option(min=0, max=65535, help="Serve HTTP on loopback, not stdio. Clients need a bearer token.")
    ] = None,
    chat_log: Annotated[
        Path | None, Option(help="Append each search, with the tool that was then run, to this .jsonl file.")
    ] = None,
    login: Annotated[
        str | None, Option(metavar="SERVER", help="Sign in to this server with OAuth, keep its tokens, and exit.")
    ] = None,
) -> None:
    """Serve one MCP server in front of many, with a search in place of their lists of tools.

    \b
    nlt mcp servers.json
    nlt mcp servers.json --login linear
    nlt mcp servers.json --program mine.json --chat-log searches.jsonl --port 8000
    """
    require("mcp")
    options.limit_numpy_threads()
    servers = _servers(config.expanduser())  # A client starts this command with no shell to expand "~".
    if login is not None:
        return _sign_in(servers, login, config)
    with redirect_stdout(sys.stderr):
        import anyio

        from nlt_dspy.encoder.heads import keep_gists_in
        from nlt_dspy.gateway.access import given_token, stored_token
        from nlt_dspy.gateway.chat_log import ChatLog
        from nlt_dspy.gateway.mcp.proxy import McpProxy
        from nlt_dspy.gateway.mcp.search_log import SearchLog
        from nlt_dspy.gateway.mcp.serving import UnblockedStderr, log_to_stderr, serve

        keep_gists_in(Path(get_app_dir("nlt")) / "index")
        selector = _selector(program)
    log = SearchLog(ChatLog(chat_log.expanduser(), "--chat-log")) if chat_log else None
    token = "" if port is None else given_token() or stored_token(tell)
    if listener := None if port is None else listen(_HOST, port):
        tell(f"Serving MCP on http://{_HOST}:{listener.getsockname()[1]}/mcp")
    with redirect_stderr(UnblockedStderr()):
        log_to_stderr(servers)
        return anyio.run(serve, lambda: McpProxy(servers, selector, log), listener, token)


def _sign_in(servers: list["ServerConfig"], name: str, config: Path) -> None:
    import anyio

    from nlt_dspy.tools.mcp_oauth import sign_in

    by_name = {server.name: server for server in servers}
    if name not in by_name:
        advice = suggest(name, by_name) or f"Name one of: {', '.join(by_name)}."
        raise InputError(f"--login: {config} has no server {name!r} that is switched on. {advice}")
    anyio.run(sign_in, by_name[name])
    tell(f"Signed in to {name!r}. A running proxy connects to it within a minute.")


def _servers(config: Path) -> list["ServerConfig"]:
    from nlt_dspy.tools.mcp_config import read_servers

    above = os.environ.get(_ABOVE, "").splitlines()
    if str(config.resolve()) in above:
        raise InputError(f"{config}: one of its servers starts nlt mcp with this same file. Remove that server.")
    marker = {_ABOVE: "\n".join([*above, str(config.resolve())])}
    return [server.model_copy(update={"env": server.env | marker}) for server in read_servers(config)]


def _selector(program: str | None) -> "nlt.Selector":
    if program:
        return nlt.load(str(Path(program).expanduser()) if program.startswith("~/") else program, "none")
    blank = nlt.Selector(["any"]).program
    return nlt.Selector(blank.but(task=blank.task.but(tools=())), lm="none")
