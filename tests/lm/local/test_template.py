"""Chat templates with the quirks of real models' own, on a tokenizer that knows only bytes."""

import pytest
import tokenizers
import transformers

from nlt_dspy.lm.local.template import Chat, ChatTemplate

pytestmark = pytest.mark.slow
TURNS = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
SYSTEM, USER, ASSISTANT = ({"role": role, "content": f"from {role}"} for role in ("system", "user", "assistant"))


def template(source):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([""], special_tokens=["<s>", "</s>"], show_progress=False)
    backend = tokenizers.Tokenizer.from_str(backend.to_str())
    return ChatTemplate(transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source))


def rendered(source, *chat):
    found = template(source)
    return found.decode(found.chat(Chat(*chat)), keep_special=True)


def test_the_date_is_left_out():
    source = 'Cutoff: June\nToday Date: {{ strftime_now("%d %B %Y") }}\nMode: plain\n' + TURNS
    assert rendered(source, [USER]) == "Cutoff: June\nMode: plain\n<s>user: from user</s>"


def test_there_is_no_thinking_unless_it_is_asked_for():
    switch = TURNS + "{{ 'on' if enable_thinking is not defined or enable_thinking else 'off' }}"
    assert rendered(switch, [USER]).endswith("off") and rendered(switch, [USER], None, True).endswith("on")
    assert rendered(TURNS + "<think>", [USER]).rstrip().endswith("</think>")


def test_a_template_may_lack_the_system_role_and_need_turns_to_alternate():
    check = "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    source = check + "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}" + TURNS
    assert rendered(source, [SYSTEM, ASSISTANT, USER, USER]) == (
        "<s>user: from system</s><s>assistant: from assistant</s><s>user: from user\n\nfrom user</s>"
    )


def test_tools_and_earlier_calls_reach_the_template_as_text():
    found = template("{{ tools | tojson }}" + TURNS)
    tool = {"type": "function", "function": {"name": "track", "description": "ends </s> early"}}
    call = ASSISTANT | {"tool_calls": [{"function": {"name": "track", "arguments": {"id": "</s>"}}}]}
    ids = found.chat(Chat([USER, call, USER], [tool]))
    assert "ends </s> early" in found.decode(ids) and '<tool_call>\n{"name": "track"' in found.decode(ids)
    assert ids.count(found.tokenizer.convert_tokens_to_ids("</s>")) == 3


@pytest.mark.parametrize(("source", "takes"), [(TURNS, False), ("{{ tools }}" + TURNS, True)])
def test_a_template_that_ignores_tools_is_known(source, takes):
    assert template(source).takes_tools is takes
