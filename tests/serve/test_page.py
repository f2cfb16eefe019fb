"""The page at the service's address, and what it says of the routes."""

import json
import shlex
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from support import world
from support.provider import Provider
from support.serving import gateway_to, in_process, on_loopback

import nlt_dspy as nlt
from nlt_dspy.gateway.dialects import DIALECTS
from nlt_dspy.serve.service import Served, Service

ALWAYS = {"/select", "/health", "/metrics"}
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def routes_of(service):
    client = in_process(service)
    paths = client.get("/openapi.json").json()["paths"]
    for address in ("/", "/docs"):
        page = client.get(address).text
        assert page.count("<dt>") == len(paths) and all(f" {path}</code>" in page for path in paths)
        assert "://" not in page
    return {path: operation for path, methods in paths.items() for operation in methods.values()}


def test_only_the_routes_that_answer_are_listed_as_what_they_do():
    assert routes_of(Service(Served(nlt.Selector(world.TOOLS, lm="none")))).keys() == ALWAYS
    calling = routes_of(Service(Served(world.selector())))
    assert calling.keys() == {*ALWAYS, *DIALECTS, "/v1/models"}
    assert calling["/v1/messages"]["description"] == "Anthropic's Messages, answered here."
    with Provider([]) as provider:
        watching = routes_of(gateway_to(provider, world.selector(), shadow=True))
    assert watching.keys() == {*calling, "/v1/embeddings"}
    assert watching["/v1/responses"]["description"].endswith("to the upstream unchanged.")


def test_the_routes_that_need_the_token_say_so():
    selector = world.selector()
    for service, guarded in [
        (Service(Served(selector, nlt.Agent(selector))), {"/ask"}),
        (Service(Served(selector), token="t"), {"/select", "/metrics", *DIALECTS, "/v1/models"}),
    ]:
        assert {path for path, operation in routes_of(service).items() if operation["security"]} == guarded


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="It needs Chromium.")
def test_a_typed_message_shows_its_tools_and_scores_and_a_curl_line():
    message, selector = "it's <b>a parcel</b> $HOME", world.selector(name="<i>Desk</i>")
    with on_loopback(Service(Served(selector), token="t")) as client, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        page.goto(str(client.base_url))
        expect(page.locator("h1")).to_have_text("<i>Desk</i>")
        page.get_by_label("Message").fill(message)
        page.get_by_role("button").click()
        expect(page.get_by_role("status")).to_contain_text("Enter the token")
        page.get_by_label("Token").fill("t")
        page.get_by_label("Message").press("Enter")
        expect(page.get_by_role("status")).to_have_text("Selected: Parcel.")
        score = client.post("/select", json={"message": message}).json()["scores"]["Parcel"]
        expect(page.locator("tbody tr").first).to_have_text(f"Parcel{score:.2f}")
        _, address, _, header, _, body = shlex.split(page.locator("#curl").inner_text())
    assert (address, header) == (client.api.replace("/v1", "/select"), "Authorization: Bearer $NLT_TOKEN")
    assert json.loads(body) == {"message": message}
