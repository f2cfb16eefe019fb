"""Chat messages as token ids, with users' text kept as text."""

import re
from typing import Any

from jinja2 import TemplateError

from nlt_dspy.models.tokenizer import TextTokenizer

_SLOT = re.compile("\ue000([0-9]+)\ue001")


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._special = {t.content: i for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        by_length = sorted(self._special, key=len, reverse=True)
        self._marks = re.compile(f"({'|'.join(map(re.escape, by_length)) or '(?!)'})")
        # Two copies, since switching one between modes is not safe across threads.
        definition = tokenizer.backend_tokenizer.to_str()
        self._trusting, self._plain = TextTokenizer(definition, trusting=True), TextTokenizer(definition)

    def text(self, text: str) -> list[int]:
        return self._plain.encode(text)

    def decode(self, ids: list[int], keep_special: bool = False) -> str:
        return self._plain.decode(ids, keep_special)

    def chat(self, messages: list[tuple[str, str]]) -> list[int]:
        """The prompt up to the start of the assistant's reply."""
        # The template sees numbered slots, so that its own special tokens can be told from typed ones.
        skeleton = self._render([(role, f"\ue000{index}\ue001") for index, (role, _) in enumerate(messages)])

        def fill(piece: str) -> str:
            return _SLOT.sub(lambda slot: messages[int(slot[1])][1], piece)

        if not any(self._marks.search(content) for _, content in messages):
            return self._trusting.encode(fill(skeleton))
        pieces = self._marks.split(skeleton)
        return [i for p in pieces for i in ([self._special[p]] if p in self._special else self.text(fill(p)))]

    def _render(self, messages: list[tuple[str, str]]) -> str:
        turns = [{"role": role, "content": content} for role, content in messages]
        try:
            return self._tokenizer.apply_chat_template(
                turns, tokenize=False, add_generation_prompt=True, enable_thinking=False
            )
        except TemplateError:
            if messages[0][0] != "system":
                raise
            # Some templates have no system role.
            return self._render([("user", f"{messages[0][1]}\n\n{messages[1][1]}"), *messages[2:]])
