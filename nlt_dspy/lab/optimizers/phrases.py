"""Better descriptions with no teacher: phrases from the rows that the model gets wrong are added to them."""

from collections import Counter
from collections.abc import Sequence

from nlt_dspy.lab.optimizers.candidates import PromptSearch, reworded
from nlt_dspy.lab.optimizers.confusions import answers_in, confusions_in
from nlt_dspy.program.row import Row

_MOST_PHRASES = 4


def add_phrases(search: PromptSearch) -> None:
    best, teach, scored = search.leader.program, search.splits.teach, search.read_for_mistakes(search.sizes.tier.checks)
    if not (confusions := confusions_in(answers_in(scored, scored.answered.decided.calibration))):
        search.supervisor.notes.append("describe found no confused tool.")
        return
    belonging, apart, used = {}, {}, [*search.leader.used, *teach]
    for confusion in confusions[: search.sizes.confused_tools]:
        name, rows = confusion.tool, confusion.mistakes
        text = best.tuned_task.by_name[name].description.rstrip(". ") or name
        if phrases := _phrases(name, text, [row for row in rows if name in row.tools], teach):
            belonging[name] = text = f"{text}; also {', '.join(phrases)}"
        neighbours = Counter(other for row in rows if name not in row.tools for other in row.tools)
        if often := [other for other, count in neighbours.most_common(2) if count > 1]:
            apart[name] = f"{text}. Not for what {' or '.join(often)} covers"
    # Small models often do worse when told what a tool is not for, so that is tried separately.
    search.offer("descriptions with phrases", reworded(best, belonging), used)
    if apart:
        search.offer("descriptions with neighbours", reworded(best, belonging | apart), used)


def _phrases(name: str, description: str, missed: list[Row], rows: Sequence[Row]) -> list[str]:
    """For each missed message, the phrase in it that best marks this tool's rows off from the others."""
    from sklearn.feature_extraction.text import CountVectorizer  # Slow to import, and seldom needed.

    words = CountVectorizer(
        ngram_range=(1, 2), stop_words="english", token_pattern=r"\b[^\W\d_]{3,}\b"
    ).build_analyzer()
    inside, outside = Counter[str](), Counter[str]()
    for row in rows:
        (inside if name in row.tools else outside).update(set(words(row.message)))
    found: Counter[str] = Counter()
    for row in missed:
        fresh = [
            p
            for p in words(row.message)
            if p in row.message.casefold() and p not in description.casefold() and inside[p] > 2 * outside[p]
        ]
        found.update(sorted(fresh, key=lambda phrase: (2 * outside[phrase] - inside[phrase], -len(phrase)))[:1])
    return [phrase for phrase, _ in found.most_common(_MOST_PHRASES)]
