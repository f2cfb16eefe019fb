"""Chat messages as token ids, with users' text kept as text."""

import json
import re
from functools import cache, cached_property
from typing import Any, NamedTuple

import transformers
from jinja2 import TemplateError

from nlt_dspy.errors import InputError
from nlt_dspy.tokenizer import TextTokenizer

_SLOT = re.compile("\ue000([0-9]+)\ue001")
_TODAY = "\ue002"
_NOW = re.compile(r"strftime_now\([^()]*\)")
_DATED = re.compile(f"[^\n.>\ue001]*{_TODAY}\\.?\n?")  # A date would make thresholds stale overnight.
_PROBE = {"type": "function", "function": {"name": "nlt_probe", "arguments": {}, "description": "", "parameters": {}}}


class Chat(NamedTuple):
    """Messages and tools in OpenAI's form."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    thinking: bool = False


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._special = {t.content: i for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        by_length = sorted(self._special, key=len, reverse=True)
        self._marks = re.compile(f"({'|'.join(map(re.escape, by_length)) or '(?!)'})")
        self._unsafe = re.compile(f"{self._marks.pattern}|[\ue000-{_TODAY}]")
        # Two copies, since switching one between modes is not safe across threads.
        definition = tokenizer.backend_tokenizer.to_str()
        self._trusting, self._plain = TextTokenizer(definition, trusting=True), TextTokenizer(definition)

    def text(self, text: str) -> list[int]:
        return self._plain.encode(text)

    def decode(self, ids: list[int], keep_special: bool = False) -> str:
        return self._plain.decode(ids, keep_special)

    @cached_property
    def takes_tools(self) -> bool:
        return "nlt_probe" in self._render(Chat([{"role": "user", "content": "a"}], [_PROBE]))

    def chat(self, chat: Chat) -> list[int]:
        """The prompt up to the start of the assistant's reply."""
        return self._encoded(*self._skeleton(chat))

    def branches(self, chat: Chat, endings: list[str]) -> tuple[list[int], list[list[int]]]:
        """The prompt up to the end of its last message, and for each ending of that message, the rest."""
        skeleton, texts = self._skeleton(chat)
        head, slot, tail = skeleton.rpartition(f"\ue000{len(texts) - 1}\ue001")
        rests = [self._encoded(slot + tail, [*texts[:-1], end]) for end in endings]
        # Encoded alone, the message's end could take other tokens than it does before an ending.
        whole = self._encoded(skeleton, [*texts[:-1], texts[-1] + endings[0]])
        fits = whole[-len(rests[0]) :] == rests[0]
        return whole[: -len(rests[0])] if fits else self._encoded(head + slot, texts), rests

    def _skeleton(self, chat: Chat) -> tuple[str, list[str]]:
        """The template sees numbered slots, so that its own special tokens can be told from typed ones."""
        texts: list[str] = []

        def slot(text: str) -> str:
            texts.append(text)
            return f"\ue000{len(texts) - 1}\ue001"

        def guarded(value: Any) -> Any:
            text = json.dumps(value, ensure_ascii=False)
            return json.loads(self._unsafe.sub(lambda mark: slot(mark[0]), text))

        tools, messages = guarded(chat.tools), []
        for message in chat.messages:
            if (calls := message.get("tool_calls")) and self._shows_calls:
                messages.append(message | {"tool_calls": guarded(calls)})
            else:
                written = (json.dumps(call["function"], ensure_ascii=False) for call in calls or ())
                text = message["content"] + "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in written)
                messages.append(
                    {key: message[key] for key in message.keys() - {"tool_calls"}} | {"content": slot(text)}
                )
        return self._render(Chat(messages, tools, chat.thinking)), texts

    @cached_property
    def _shows_calls(self) -> bool:
        """SmolLM3's template, for one, expects earlier calls as text."""
        turns: Any = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "", "tool_calls": [_PROBE]}]
        try:
            return "nlt_probe" in self._render(Chat(turns))
        except TemplateError:
            return True

    def _encoded(self, skeleton: str, texts: list[str]) -> list[int]:
        def fill(piece: str) -> str:
            return _SLOT.sub(lambda slot: texts[int(slot[1])], piece)

        if not any(map(self._marks.search, texts)):
            return self._trusting.encode(fill(skeleton))
        pieces = self._marks.split(skeleton)
        return [i for p in pieces for i in ([self._special[p]] if p in self._special else self.text(fill(p)))]

    def _render(self, chat: Chat) -> str:
        source = _NOW.sub(f'"{_TODAY}"', self.tokenizer.get_chat_template(tools=chat.tools))
        options = {"chat_template": source, "tools": chat.tools, "enable_thinking": chat.thinking}
        try:
            text = self.tokenizer.apply_chat_template(
                chat.messages, tokenize=False, add_generation_prompt=True, **options
            )
        except TemplateError:
            if (plainer := _plainer(chat.messages)) == chat.messages:
                raise
            return self._render(chat._replace(messages=plainer))
        opened = not chat.thinking and text.rstrip().endswith("<think>")
        return _DATED.sub("", text) + ("\n</think>\n\n" if opened else "")


def _plainer(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For a template that has no system role, or needs the user and the assistant to take turns."""
    turns = [{"role": "user", "content": ""}]
    for message in messages:
        role = "assistant" if message["role"] == "assistant" else "user"
        if role == turns[-1]["role"]:
            turns[-1] = {"role": role, "content": f"{turns[-1]['content']}\n\n{message['content']}".lstrip()}
        else:
            turns.append(message | {"role": role})
    return turns


@cache
def open_template(source: str) -> ChatTemplate:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except (OSError, ValueError, RuntimeError, AssertionError, AttributeError) as error:
        problem = str(error).splitlines()[0]
        raise InputError(f"local/{source} cannot be loaded: {problem} Give a hub id or a folder.") from None
    if not tokenizer.chat_template:
        raise InputError(f"local/{source} has no chat template. Use an instruction-tuned model.")
    return ChatTemplate(tokenizer)
