"""A finished sweep as one table: each trial pooled over the tasks, and paired with a baseline."""

import argparse
from collections import defaultdict
from pathlib import Path

from common import header, line

from nlt_dspy.lab.measuring.metrics import Table, argument_figures, costs, paired_difference
from nlt_dspy.lab.sweep.folder import SweepFolder

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("sweep", type=Path, help="the folder that the sweep wrote")
parser.add_argument("baseline", help="a trial's name, as on the leaderboard")
args = parser.parse_args()

runs = SweepFolder(args.sweep).read()[1]
names = sorted({name for run in runs for name in run.per_tool})
# Each task numbers its clusters from zero.
clusters, pooled = {}, defaultdict(list)
for run in runs:
    for outcome in run.outcomes:
        cluster = clusters.setdefault((run.settings["task"], outcome.cluster), len(clusters))
        pooled[run.name].append(outcome.but(cluster=cluster))
tables = {trial: Table(outcomes, names) for trial, outcomes in pooled.items()}
if args.baseline not in tables:
    parser.error(f"the trials of this sweep are: {'; '.join(tables)}")


def against_baseline(table: Table, figure: str) -> str:
    if table is tables[args.baseline]:
        return ""
    paired = paired_difference(table, tables[args.baseline])[figure]
    return "{:+.1f} ({:+.0f} to {:+.0f})".format(*(100 * x for x in (paired["difference"], *paired["interval"])))


header(["Trial", "Answers", "Micro-F1", "Paired", "Exact", "Paired", "Whole calls", "Failed", "Tokens"])
for trial, table in tables.items():
    (micro, _, exact), spent = 100 * table.headlines()[0], costs(table.outcomes)
    whole = argument_figures(table.outcomes).get("full_success")
    line(
        *(trial, spent["rows"]),
        *(f"{micro:.1f}", against_baseline(table, "micro_f1")),
        *(f"{exact:.1f}", against_baseline(table, "exact_match")),
        *("" if whole is None else f"{100 * whole:.1f}", spent["failed"]),
        round(spent["input_tokens"] + spent["output_tokens"]),
    )
