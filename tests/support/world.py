"""A small task, and a scripted model whose answers depend on its prompt.

The model knows each tool's plain word. It knows that "dosh" means Refund only if the prompt shows it somewhere:
in a demo, a description or the instructions. So a prompt can really be improved, and no threshold can stand in.
"""

import itertools
import json
import re
import zlib
from pathlib import Path

import yaml

import nlt_dspy as nlt
from support.scripted import asked, grid_reply, prompt_of, scripted_lm
from support.server import say_grid

TOOLS = {"Refund": "getting money back", "Parcel": "where a delivery is", "Human": "speaking to a person"}
SLANG = "where is my dosh"
HINT = "A message about dosh needs Refund."
_KINDS = [
    ("my dosh", ["Refund"]),
    ("a parcel", ["Parcel"]),
    ("a human", ["Human"]),
    ("the weather", []),
    ("dosh, I said", ["Refund"]),
    ("a refund and a human", ["Refund", "Human"]),
    *((words, []) for words in ("lunch", "football", "nothing", "my cat")),
]

_draws = itertools.count()


def rows(count=60, start=0):
    kinds = ((number, *_KINDS[number % len(_KINDS)]) for number in range(start, start + count))
    return [{"message": f"Note {number}: about {words}", "tools": tools} for number, words, tools in kinds]


def chances(context, message):
    needed = {name for name in TOOLS if name.lower() in message} | (
        {"Refund"} if "dosh" in context and "dosh" in message else set()
    )
    noise = zlib.crc32(message.encode()) % 100 / 1000
    return {name: 0.85 + noise if name in needed else 0.05 + noise for name in TOOLS}


def proposal(prompt):
    """What a capable teacher says to any of DSPy's or GEPA's requests for a better prompt."""
    if "Your output fields are:" not in prompt:
        return f"```\n{HINT}\n```"
    listed = prompt.split("Your output fields are:")[1].split("All interactions")[0]
    fields = re.findall(r"^\d+\. `(\w+)`", listed, re.M)
    values = {name: {"choice": HINT} if name == "module_advice" else HINT for name in fields}
    if "a JSON object" in prompt:
        return json.dumps(values)
    return "".join(f"[[ ## {name} ## ]]\n{value}\n\n" for name, value in values.items()) + "[[ ## completed ## ]]"


def reply(request):
    prompt, message = prompt_of(request), asked(request)
    if prompt.startswith("An assistant is about to use a tool"):
        return "Yes"
    if not prompt.startswith("You choose tools"):
        return proposal(prompt)
    lucky = request.config.temperature == 1 and next(_draws) % 3 == 0  # Sampling sometimes hits on the meaning.
    scores = chances("dosh" if lucky else prompt.removesuffix(message), message)
    if "Tools: <the names" in prompt:
        return f"Tools: {', '.join(name for name in TOOLS if scores[name] > 0.5) or 'none'}"
    return grid_reply(scores)


def served(body):
    """The same model, for `ChatServer`."""
    *earlier, message = (str(turn["content"]) for turn in body["messages"])
    prompt = "\n".join([*earlier, message])
    return say_grid(chances("\n".join(earlier), message)) if prompt.startswith("You choose tools") else proposal(prompt)


def model(name="scripted/model"):
    return scripted_lm(reply, name)


def selector(lm=None, **task):
    return nlt.Selector(task.pop("tools", TOOLS), lm=lm or model(), **{"name": "Desk", "screen": "off", **task})


def task_folder(path="desk", train=60, test=12, **task):
    folder = Path(path)
    folder.mkdir(exist_ok=True)
    (folder / "task.yaml").write_text(
        yaml.safe_dump({"name": "Desk", "screen": "off", "tools": TOOLS, **task}, sort_keys=False)
    )
    for name, found in (("train", rows(train)), ("test", rows(test, 1000))):
        if found:
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in found))
    return folder
