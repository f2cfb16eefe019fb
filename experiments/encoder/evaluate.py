"""How often a selector is exactly right on written catalogs that the encoder never saw, by kind of message.

python -m experiments.encoder.evaluate dev|test [--rows] [--errors]
"""

import argparse
from collections import defaultdict
from collections.abc import Callable

import numpy as np

import nlt_dspy as nlt
from experiments.encoder.catalogs import Catalog, Line, written
from nlt_dspy import lab
from nlt_dspy.conversation.turns import write_turns

Select = Callable[[Line], list[str]]


def ours(catalog: Catalog, rows: list[Line]) -> Select:
    selector = nlt.Selector([{"name": tool.name, "description": tool.description} for tool in catalog.tools], lm="none")
    if rows:
        labelled = [{"message": line.message, "tools": [tool.name for tool in line.asked]} for line in rows]
        selector = lab.compile(selector, labelled, track=False, progress=False)
    return lambda line: selector(line.message, write_turns(line.history)).tools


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
    given = parser.parse_args()
    for kind, right in sorted(measure(given.folder, ours, given.rows, given.errors).items()):
        print(f"{kind}: {np.mean(right):.1%} of {len(right)}")


if __name__ == "__main__":
    main()
