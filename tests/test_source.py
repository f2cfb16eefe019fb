import re
from collections import Counter

from support.command import ROOT


def test_each_class_has_a_name_of_its_own():
    texts = [path.read_text("utf-8") for path in (ROOT / "nlt_dspy").rglob("*.py")]
    names = Counter(name for text in texts for name in re.findall(r"^class _?(\w+)", text, re.M))
    assert [name for name, count in names.items() if count > 1] == []
