"""A finished sweep of one model as a table: each style pooled over tasks and wordings, and paired with a baseline."""

import argparse
from collections import defaultdict
from pathlib import Path

from common import header, line

from nlt_dspy.lab.measuring.metrics import Table, argument_figures, costs, paired_difference
from nlt_dspy.lab.sweep.folder import SweepFolder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sweep", type=Path, help="the folder that the sweep wrote")
parser.add_argument("baseline", help="the name of a style in the sweep's file")
args = parser.parse_args()

runs = SweepFolder(args.sweep).read()[1]
names = sorted({name for run in runs for name in run.per_tool})
# A message stays one cluster in all its wordings, since those answers are not independent.
clusters, pooled = {}, defaultdict(list)
for run in runs:
    for outcome in run.outcomes:
        cluster = clusters.setdefault((run.settings["task"], outcome.cluster), len(clusters))
        pooled[run.name.partition(", ")[0]].append(outcome.but(cluster=cluster))
tables = {style: Table(outcomes, names) for style, outcomes in pooled.items()}
if args.baseline not in tables:
    parser.error(f"the styles of this sweep are: {', '.join(tables)}")


def against_baseline(table: Table, figure: str) -> str:
    if table is tables[args.baseline]:
        return ""
    paired = paired_difference(table, tables[args.baseline])[figure]
    return "{:+.1f} ({:+.0f} to {:+.0f})".format(*(100 * x for x in (paired["difference"], *paired["interval"])))


header(["Style", "Answers", "Micro-F1", "Paired", "Exact", "Paired", "Whole calls", "Failed", "Tokens"])
for style, table in tables.items():
    (micro, _, exact), spent = 100 * table.headlines()[0], costs(table.outcomes)
    whole = argument_figures(table.outcomes).get("full_success")
    line(
        *(style, spent["rows"]),
        *(f"{micro:.1f}", against_baseline(table, "micro_f1")),
        *(f"{exact:.1f}", against_baseline(table, "exact_match")),
        *("" if whole is None else f"{100 * whole:.1f}", spent["failed"]),
        round(spent["input_tokens"] + spent["output_tokens"]),
    )
