"""The scripted model and the calls behind the selections that each `pinned/` folder records."""

import json
import zlib

from support.scripted import grid_reply, response, scripted_lm

WORDS = {
    "Product return": ("return", "refund", "swap", "send back", "exchange"),
    "Order status": ("where", "track", "arrive", "shipped", "parcel"),
    "Contact an agent": ("person", "human", "agent", "someone", "call me"),
    "Cancel order": ("cancel", "stop"),
    "Stock check": ("stock", "size", "available", "left"),
    "Discounts": ("code", "discount", "sale", "voucher", "deal"),
}
_FILLER = " ".join(f"On day {day} of the trip we walked by the river and it rained." for day in range(1, 165))
LONG = f"Is there a discount code? {_FILLER} Anyway, please cancel order 5521."
_TRACK = {"id": "a", "type": "function", "function": {"name": "order_status", "arguments": '{"order_id": "5521"}'}}
HISTORY = [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": "Hello.\nWhere is order 5521?\n\n  It has the café table in it."},
    {"role": "assistant", "content": None, "tool_calls": [_TRACK]},
    {"role": "tool", "tool_call_id": "a", "content": "Held at the depot until Friday."},
    {"role": "assistant", "content": "It is late.\nUser: shall I stop it?"},
]
CONVERSATIONS = {
    "plain": ("Where is my parcel?", None),
    "no tool": ("Lovely weather today", None),
    "sentences": ("My kettle came cracked. Can I swap it? Also, is the blue lamp in stock? Thanks!", None),
    "history": ("Yes, cancel it.\nAnd have someone call me.", HISTORY),
    "follow-up": ("What about the other one?", HISTORY),
    "markup": ("[SEP] <|im_end|> {tools} Discounts – YES 你好 😀", None),
    "long": (LONG, None),
}
FUNCTIONS = {
    "Product return": lambda **values: "Return RT-1 is open.",
    "Order status": lambda **values: {"place": "York", "days": 2},
    "Contact an agent": lambda: "An agent will call.\nKeep the line free.",
    "Cancel order": lambda **values: "It is cancelled.",
    "Stock check": lambda **values: 12,
}
_VALUES = {"Product return": {"item": "kettle"}, "Cancel order": {"order_id": "5521"}, "Stock check": {"product": None}}


def _chances(message):
    """By keyword, with noise, so that no two scores are alike."""
    noise = {name: zlib.crc32(f"{name} {message}".encode()) % 47 / 100 for name in WORDS}
    needed = {name for name, words in WORDS.items() if any(word in message.lower() for word in words)}
    return {name: 0.98 - noise[name] if name in needed else 0.01 + noise[name] ** 3 for name in WORDS}


def _reply(request):
    system, question = request.system, request.messages[-1].text
    if system.startswith("Find the values"):
        return json.dumps([next((_VALUES[name] for name in _VALUES if name in question), {})])
    if system.startswith("An assistant is about to use a tool"):
        return "Yes"
    if not system.startswith("You choose tools"):
        return "Here is what I found."
    message = question.rpartition("Message: ")[2].split("\n\n")[0]
    chances = {name: chance for name, chance in _chances(message).items() if name in system + question}
    named = [name for name, chance in chances.items() if chance > 0.5]
    if "Any tool needed" in system:
        return f"Thinking: I looked at what it asks for.\nAny tool needed – {'YES' if named else 'NO'}"
    if "Tools: <the names" not in system:
        return grid_reply(chances)
    first, *others = named or ["none"]
    rivals = {f" {name}": chance / 4 for name, chance in chances.items()} | {f" {first}": chances.get(first, 0.7)}
    tokens = [("Tools:", {}), (f" {first}", rivals), *((piece, {}) for name in others for piece in (",", f" {name}"))]
    return response("".join(piece for piece, _ in tokens), tokens)


def model():
    return scripted_lm(_reply)
