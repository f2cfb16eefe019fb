import asyncio

import pytest
from support.scripted import TOOLS, grid_for, scripted_lm

import nlt_dspy as nlt
from nlt_dspy.agent.consent import Consent


@pytest.fixture(autouse=True)
def scripted_doubt(request, monkeypatch):
    """Tests of the agent's mechanics do not hang on the encoder's weights. Those marked `model` use the real ones."""

    async def chance_asked(consent, tool):
        return 0.1 if "n't" in consent.conversation.message else 1.0

    if not request.node.get_closest_marker("model"):
        monkeypatch.setattr(Consent, "_chance_asked", chance_asked)


class Desk:
    """An agent's scripted model. It tells the steps apart by their prompts, since they may run in any order."""

    def __init__(self):
        self.needed, self.values = [], {}
        self.requests = {"select": [], "arguments": [], "respond": []}
        self.together, self.asked_together = "[]", []
        self.check, self.checks = lambda _: "Yes", []
        self.select, self.respond = lambda _: grid_for(*self.needed), lambda _: "Here you are."
        self.lm = scripted_lm(self._reply)

    def agent(self, tools, style="grid", catalog=TOOLS, **options):
        return nlt.Agent(nlt.Selector(catalog, lm=self.lm, name="Shoe Desk", style=style), tools, **options)

    @property
    def told(self):
        """What the Response step was last shown."""
        return self.requests["respond"][-1].messages[-1].text

    def _reply(self, request):
        if request.system.startswith("You choose tools"):
            self.requests["select"].append(request)
            return self.select(request)
        if request.system.startswith(("An assistant is about to", "An assistant lacks")):
            self.checks.append(request)
            return self.check(request)
        if "There are several tools" in request.system:
            self.asked_together.append(request)
            return self.together
        for tool, replies in self.values.items():
            if f"Tool: {tool}" in request.system + request.messages[-1].text:
                self.requests["arguments"].append(request)
                return replies.pop(0)
        self.requests["respond"].append(request)
        return self.respond(request)


@pytest.fixture
def desk():
    return Desk()


@pytest.fixture(params=["sync", "async"])
def ask(request):
    if request.param == "sync":
        return lambda agent, *inputs: agent(*inputs)
    return lambda agent, *inputs: asyncio.run(agent.acall(*inputs))
