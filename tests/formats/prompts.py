"""A hash of all the requests that each style sends, to compare with those that version 0.3.0 sent."""

from contextlib import suppress
from dataclasses import replace
from itertools import product

import dspy
from formats.replay import HISTORY
from support.scripted import RETURN, STATUS, TOOLS, prompt_of, response, scripted_lm

import nlt_dspy as nlt
from nlt_dspy.settings import digest

STYLES = {
    **{kind: {"kind": kind} for kind in ("grid", "ask", "names", "action", "json", "native")},
    "reasons": {"scale": "three_level", "reasons": True, "thinking": "steps", "listing": "full", "marker": None},
    "gate": {"gate": True, "scale": "five_point", "thinking": "brief", "listing": "names"},
    "written ask": {"kind": "ask", "generate": True},
    "written names": {"kind": "names", "generate": True, "thinking": "brief"},
}
_CALL = {"name": STATUS, "arguments": {"order_id": "5521"}}
_DEMOS = [
    dspy.Example(message="And where is it now?", history=HISTORY, tools=[STATUS], calls=[_CALL]),
    dspy.Example(message="These pinch", tools=[RETURN], offered=[RETURN, STATUS]),
    dspy.Example(message="Thanks", tools=[]),
]


def _reply(request):
    """Unreadable wherever it can be, so that the second try is sent too."""
    if questions := (request.config.extensions or {}).get("nlt_plan", {}).get("questions"):
        chances = [[number + 1 for number, _ in enumerate(question["options"])] for question in questions]
        return replace(response("Scored"), provider_data={"chances": chances})
    if "Any tool needed" in prompt_of(request):
        return "Thinking: It is about a parcel.\nAny tool needed – YES"
    return "Yes" if "cannot be used" in prompt_of(request) else "Hm <tool_call>{"


def requests_hash(style):
    sent = []
    for model, in_process in (("scripted/model", False), ("scripted/claude", False), ("scripted/local", True)):
        lm = scripted_lm(_reply, model)
        lm.engine.declared_capabilities = {"follows_plans": in_process}
        selector = nlt.Selector(TOOLS, lm=lm, name="Desk", context="a shop", style=STYLES[style])
        predict = selector.predictors()[0]
        shortlist = predict.signature.delete("use_product_return")
        for predict.demos, history in product(([], _DEMOS), ([], HISTORY)):
            with suppress(nlt.ReplyError):
                selector("Where is my café table?", history)
            with suppress(nlt.ReplyError):
                predict(message="Where is it?", history=history, signature=shortlist)
            sent.append(selector.messages("Hello", history))
        for request in lm.engine.requests:
            sent.append(repr([request.system, request.messages, request.tools, request.config]))
    return digest(sorted(map(str, sent)))
