"""One interface to both major versions of `tokenizers`."""

from functools import partial
from typing import Any


def encodable(text: str) -> str:
    """JSON can carry half of a surrogate pair, which no tokenizer or file accepts."""
    return text if text.isascii() else text.encode(errors="replace").decode()


class TextTokenizer:
    """The text of a tokenizer.json, with no padding or truncation. Typed special tokens stay text unless `trusting`."""

    def __init__(self, definition: str, trusting: bool = False) -> None:
        import tokenizers

        backend: Any = tokenizers.Tokenizer.from_str(definition)
        # The base install gets tokenizers 1, while transformers 5 holds it at 0.23, which has another interface.
        if tokenizers.__version__.startswith("0."):
            backend.no_padding()
            backend.no_truncation()
            backend.encode_special_tokens = not trusting
            self._encode = backend.encode
        else:
            backend = backend.compile()
            self._encode = partial(backend.encode, encode_special_tokens=not trusting, padding=None, truncation=None)
        self._decode = backend.decode

    def encode(self, text: str) -> list[int]:
        return self._encode(text, add_special_tokens=False).ids

    def decode(self, ids: list[int], keep_special: bool = False) -> str:
        return self._decode(ids, skip_special_tokens=not keep_special)

    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the model expects before and after a text."""
        word, framed = self.encode("a"), self._encode("a", add_special_tokens=True).ids
        start = framed.index(word[0])
        return framed[:start], framed[start + len(word) :]
