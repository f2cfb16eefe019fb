"""Whatever conversation a real client can hold with the strict provider, it can hold through the gateway."""

import logging

import pytest
from support import clients
from support.clients import ANSWERS, FUNCTIONS, loaded_in
from support.provider import BINDING_BETA, SIGNING, STALE, Provider
from support.serving import gateway_to, metric, on_loopback

import nlt_dspy as nlt
from nlt_dspy.gateway.dialects.anthropic import needs_whole_list

pytestmark = pytest.mark.model
ANTHROPIC, OPENAI, ELSEWHERE = "api.anthropic.com", "api.openai.com", "127.0.0.1"
UPSTREAMS = [
    ("chat", OPENAI, "gpt-4.1"),
    ("responses", OPENAI, "gpt-6.1-sol"),
    ("responses", OPENAI, "gpt-5.2"),
    ("messages", ANTHROPIC, SIGNING),
    ("messages", ELSEWHERE, "m"),
]
CASES = [
    pytest.param(client, api, host, name, id=f"{client.__name__}-{api}-{name}")
    for client in (clients.own_client, clients.langchain, clients.pydantic, clients.agents_sdk)
    for api, host, name in UPSTREAMS
    if (client, api) != (clients.agents_sdk, "messages")  # It has no client for that API.
]
streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def running():
    with Provider(clients.model) as provider, on_loopback(gateway_to(provider, nlt.Selector(FUNCTIONS))) as gateway:
        gateway.provider = provider
        yield gateway


@pytest.fixture
def gateway(running):
    running.service.top, running.service.upstream.host = 1, ANTHROPIC
    running.provider.requests.clear()
    running.provider.refusals.clear()
    return running


@streamed
@pytest.mark.parametrize(("client", "api", "host", "name"), CASES)
def test_a_conversation_that_needs_a_held_tool_is_never_refused(gateway, client, api, host, name, stream):
    gateway.service.upstream.host, provider = host, gateway.provider
    assert client(gateway.api, api, name, stream) == ANSWERS and not provider.refusals
    assert "get_weather" not in loaded_in(provider.requests[2])
    assert max(len(loaded_in(body)) for body in provider.requests) < len(FUNCTIONS) / 2
    assert {bool(body.get("stream")) for body in provider.requests} == {stream}


@pytest.mark.parametrize("api", ["messages", "chat"])
def test_a_model_that_signs_gets_the_whole_list_where_nothing_can_be_deferred(gateway, api, caplog):
    gateway.service.upstream.host, name = ELSEWHERE, SIGNING if api == "messages" else "anthropic/claude-opus-5.5"
    needs_whole_list.cache_clear()
    with caplog.at_level(logging.WARNING):
        assert clients.own_client(gateway.api, api, name, False) == ANSWERS and not gateway.provider.refusals
    assert {len(loaded_in(body)) for body in gateway.provider.requests} == {len(FUNCTIONS)}
    assert caplog.text.count("signs its thinking") == 1


@streamed
@pytest.mark.parametrize(("first", "then", "drops"), [(None, 1, False), (1, 2, True), (1, None, True)])
def test_a_signed_conversation_outlasts_a_change_of_plan(gateway, first, then, drops, stream, monkeypatch):
    def change_after_a_turn(body):
        answer = clients.model(body)
        gateway.service.top = then if answer.text else gateway.service.top
        return answer

    gateway.service.top, provider = first, gateway.provider
    monkeypatch.setattr(provider, "_reply", change_after_a_turn)
    before = metric(gateway, "nlt_requests_resent_total")
    assert clients.own_client(gateway.api, "messages", SIGNING, stream) == ANSWERS
    assert set(provider.refusals) == {STALE}
    assert metric(gateway, "nlt_requests_resent_total") == before + 3
    assert ("drop_block" in str(provider.requests[-1])) == (BINDING_BETA in str(provider.request_headers[-1])) == drops


def test_a_client_that_chose_what_a_stale_signature_does_keeps_its_choice(gateway):
    stale = {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm.", "signature": "other"}]}
    asked = {"model": SIGNING, "messages": [{"role": "user", "content": "Hi"}, stale]}
    thinking = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}}
    betas = {"anthropic-beta": f"some-beta,{BINDING_BETA}"}
    assert STALE in gateway.post("/v1/messages", json=asked | {"thinking": thinking}, headers=betas).text
    assert gateway.post("/v1/messages", json=asked, headers={"anthropic-beta": "some-beta"}).status_code == 200
    assert gateway.provider.request_headers[-1]["anthropic-beta"] == betas["anthropic-beta"]
