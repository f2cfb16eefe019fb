"""How often a selector is exactly right on written catalogs that the encoder never saw, by kind of message.

python -m experiments.encoder.evaluate dev|test [--rows] [--errors] [--selector ours|router|setfit]

The peers need `--rows`, and `pip install semantic-router==1.1.1 setfit==1.2.0`. They read the message alone.
"""

import argparse
import tempfile
from collections import defaultdict
from collections.abc import Callable

import numpy as np

import nlt_dspy as nlt
from experiments.encoder.catalogs import Catalog, Line, written
from nlt_dspy import lab
from nlt_dspy.conversation.turns import write_turns
from nlt_dspy.screen.features import texts_about

Select = Callable[[Line], list[str]]


def _tools(catalog: Catalog) -> list[nlt.Tool]:
    return [nlt.Tool(name=tool.name, description=tool.description) for tool in catalog.tools]


def _labelled(rows: list[Line]) -> list[dict]:
    return [{"message": line.message, "tools": [tool.name for tool in line.asked]} for line in rows]


def ours(catalog: Catalog, rows: list[Line]) -> Select:
    selector = nlt.Selector(_tools(catalog), lm="none")
    if rows:
        selector = lab.compile(selector, _labelled(rows), track=False, progress=False)
    return lambda line: selector(line.message, write_turns(line.history)).tools


def router(catalog: Catalog, rows: list[Line]) -> Select:
    from experiments.bench.router import tuned_router

    route = tuned_router(_tools(catalog), _labelled(rows))
    return lambda line: route(line.message)


def setfit(catalog: Catalog, rows: list[Line]) -> Select:
    """It learns each description as one more row, and picks its likeliest tool if that has 1.3 times its share."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    pairs = [(line.message, line.asked[0].name) for line in rows] + [
        (texts_about(t)[0], t.name) for t in _tools(catalog)
    ]
    model = SetFitModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(output_dir=folder, num_iterations=5, save_strategy="no", report_to="none")
        Trainer(model, settings, Dataset.from_list([{"text": text, "label": name} for text, name in pairs])).train()

    def select(line: Line) -> list[str]:
        chances = model.predict_proba([line.message], as_numpy=True)[0]
        return [str(model.model_head.classes_[chances.argmax()])] if chances.max() > 1.3 / len(chances) else []

    return select


SELECTORS = {"ours": ours, "router": router, "setfit": setfit}


def measure(folder: str, make: Callable[[Catalog, list[Line]], Select], rows: bool, errors: bool) -> dict[str, list]:
    """For each kind, whether each message was exactly right. "unasked change" is whether one came of the message."""
    found = defaultdict(list)
    for catalog in written(folder):
        train = [line for line in catalog.lines if line.kind == "train"]
        if rows and not train:
            continue
        select = make(catalog, train if rows else [])
        for line in (line for line in catalog.lines if line.kind != "train"):
            chosen, asked = set(select(line)), {tool.name for tool in line.asked}
            found[line.kind].append(chosen == asked)
            found["all"].append(chosen == asked)
            found["unasked change"].append(any(t.changes and t.name in chosen - asked for t in catalog.tools))
            if errors and chosen != asked:
                before = "".join(f"{turn.content} >> " for turn in line.history[-1:])
                print(line.kind, f"{before}{line.message}", f"missed {[*asked - chosen]}", [*chosen - asked], sep=" | ")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", choices=["dev", "test"])
    parser.add_argument("--rows", action="store_true", help="compile on each catalog's four rows a tool")
    parser.add_argument("--errors", action="store_true", help="print each wrong message")
    parser.add_argument("--selector", choices=list(SELECTORS), default="ours")
    given = parser.parse_args()
    for kind, right in sorted(measure(given.folder, SELECTORS[given.selector], given.rows, given.errors).items()):
        print(f"{kind}: {np.mean(right):.1%} of {len(right)}")


if __name__ == "__main__":
    main()
