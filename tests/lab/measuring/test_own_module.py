import dspy
import pytest
from support.scripted import STATUS, TOOLS, grid_for, scripted_lm

import nlt_dspy as nlt
from nlt_dspy import lab


def evaluate(**methods):
    module = type("Router", (dspy.Module,), methods)()
    module.selector = nlt.Selector(TOOLS, lm=scripted_lm(lambda request: grid_for(STATUS)))
    lab.evaluate(module, [dspy.Example(message="Where is it?", tools=[STATUS])], track=False, progress=False)
    return module.selector.get_lm().engine.requests


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, question: self.selector(question),
        lambda self, question, **_: self.selector(question),
        lambda self, *, message, history=None: self.selector(message, history),
        lambda self, **inputs: self.selector(**inputs),
    ],
)
def test_forward_gets_the_message_however_it_is_declared(forward):
    assert "Where is it?" in evaluate(forward=forward)[0].messages[-1].text


def test_a_module_that_cannot_be_called_with_a_message_is_refused():
    with pytest.raises(nlt.InputError, match=r"Router\.forward must take the message alone.*'user'"):
        evaluate(forward=lambda self, message, user: self.selector(message))
    with pytest.raises(nlt.InputError, match="Router has no `forward`"):
        evaluate()
