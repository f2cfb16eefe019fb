import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.scripted import TOOLS

import nlt_dspy as nlt
from nlt_dspy.program.opening import open_program, parse_program, was_edited
from nlt_dspy.program.program import Program
from nlt_dspy.program.weights import Packed
from nlt_dspy.tools.tool import name_key

TEXT = st.text(st.characters(codec="utf-8"), max_size=12)
WORDS = TEXT.filter(name_key)
MESSAGE = WORDS | st.just("00000000")  # Saving gives a phone number a stand-in.
SHARE = st.floats(0, 1)
NUMBER = st.floats(allow_nan=False, allow_infinity=False)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | NUMBER | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=4,
)
OBJECT = st.dictionaries(TEXT, JSON, max_size=2)
FIT = st.fixed_dictionaries({"weights": st.tuples(NUMBER, NUMBER), "bias": NUMBER, "threshold": SHARE})
SCHEMA = st.fixed_dictionaries(
    {"properties": st.dictionaries(TEXT, st.fixed_dictionaries({"default": JSON}), max_size=2)}
)
STYLE = st.fixed_dictionaries(
    {"kind": st.sampled_from(["grid", "names", "action", "json", "native"])},
    optional={"thinking": st.sampled_from(["brief", "steps"]), "marker": st.none() | TEXT, "gate": st.booleans()},
)


def some(required, **optional):
    return st.fixed_dictionaries(required, optional=optional)


@st.composite
def artifacts(draw):
    names = [" ".join(name.split()) for name in draw(st.lists(WORDS, min_size=1, max_size=4, unique_by=name_key))]
    name = st.sampled_from(names)
    tools = [draw(some({"name": st.just(n)}, description=TEXT, threshold=SHARE, parameters=SCHEMA)) for n in names]
    demo = some(
        {"message": MESSAGE, "tools": st.lists(name, unique=True)},
        calls=st.lists(some({"name": name, "arguments": OBJECT}), max_size=2),
        history=st.lists(some({"role": st.just("user"), "content": TEXT}), max_size=2),
    )
    body = some(
        {"task": some({"name": WORDS, "tools": st.just(tools)}, context=TEXT, style=STYLE)},
        descriptions=st.dictionaries(name, TEXT),
        steps=some({"select": some({"demos": st.lists(demo, max_size=2)}, instructions=WORDS)}),
        calibration=some({"lm": some({"pooled": FIT, "tools": st.dictionaries(name, FIT)})}),
        provenance=OBJECT,
    )
    return Program.parse(draw(body), "drawn")


@given(artifacts())
def test_any_artifact_comes_back_as_it_was_saved(artifact):
    artifact.save("drawn.json")
    assert open_program("drawn.json") == artifact.redacted()
    assert open_program("drawn.json").to_text() == artifact.to_text()


@given(artifacts())
def test_any_selector_comes_back_with_the_same_prompt_and_thresholds(artifact):
    selector = nlt.Selector(artifact.redacted())
    selector.save("drawn.json")
    loaded = nlt.load("drawn.json")
    assert (loaded.messages("Hello"), loaded.thresholds) == (selector.messages("Hello"), selector.thresholds)


@pytest.fixture
def body():
    fit = {"weights": [1, 0], "bias": 0, "threshold": 0.5}
    learned = {"steps": {"select": {"demos": [{"message": "Hi", "tools": [], "calls": [{"name": "a"}]}]}}}
    saved = nlt.Selector(TOOLS).program.to_json() | learned | {"calibration": {"lm": {"pooled": fit, "tools": {}}}}
    return json.loads(json.dumps(saved))


def test_an_artifact_cut_short_anywhere_is_refused(body):
    data = json.dumps(body | {"provenance": {"note": "退货"}}, ensure_ascii=False).encode()
    for end in [*range(0, len(data), 37), *range(len(data) - 10, len(data))]:
        Path("shop.json").write_bytes(data[:end])
        with pytest.raises(nlt.InputError, match=r"shop\.json"):
            nlt.load("shop.json")


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"format": 99, "novelty": 1}, "newer than this release.*Upgrade"),
        ({"format": "1"}, "whole number"),
        ({"api_base": "http://127.0.0.1"}, "unknown key 'api_base'"),
        ({"sure": 1.5}, "sure"),
        ({"calibration": {"lm": {"pooled": {"weights": [1], "bias": 0, "threshold": 0.5}, "tools": {}}}}, "2 weights"),
        ({"calibration": {"screen": {"pooled": {"weights": [1], "bias": 0, "threshold": 0}, "tools": {}}}}, "missing"),
    ],
)
def test_an_edited_or_newer_artifact_is_refused_with_the_field(body, change, said):
    Path("shop.json").write_text(json.dumps(body | change))
    with pytest.raises(nlt.InputError, match=f"shop.json.*{said}"):
        nlt.load("shop.json")


def test_a_program_tells_whether_it_was_edited_wherever_it_is_moved(body):
    body = parse_program(body, "shop.json").to_json()
    Path("moved.json").write_text(json.dumps(body, indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert was_edited(Path("moved.json")) is False
    body["task"]["tools"][0]["description"] = "in other words"
    Path("moved.json").write_text(json.dumps(body))
    assert was_edited(Path("moved.json")) is True
    assert open_program("moved.json").task.tools[0].description == "in other words"


def test_whether_a_program_with_no_checksum_was_edited_is_not_known():
    assert was_edited(Path(__file__).parents[1] / "formats/3/program.json") is None


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("junk", [None, "text", -1, float("nan"), [], [[]], {}, {"name": {}}], ids=repr)
def test_junk_in_any_field_is_refused_or_harmless(body, junk):
    for parent, key in list(places(body)):
        kept, parent[key] = parent[key], junk
        try:
            assert nlt.Selector(parse_program(body, "edited")).messages("Hello")
        except nlt.InputError:
            pass
        finally:
            parent[key] = kept


def test_damaged_weights_are_refused():
    packed = Packed.of(np.arange(6).reshape(2, 3))
    assert Packed.parse(packed.model_dump(), "weights").array.tolist() == [[0, 1, 2], [3, 4, 5]]
    for data in (packed.data[:-4], packed.data[:-8], "not base64!"):
        with pytest.raises(nlt.InputError, match="weights"):
            Packed.parse({"shape": [2, 3], "data": data}, "weights")


def test_a_save_that_fails_says_so_and_leaves_nothing_behind():
    Path("shop.json").mkdir()
    for path in ("shop.json", "shop.pkl"):
        with pytest.raises(nlt.InputError, match=path):
            nlt.Selector(TOOLS).save(path)
    assert [path.name for path in Path().iterdir()] == ["shop.json"]


def test_a_reader_of_the_old_file_is_not_disturbed_by_a_save():
    nlt.Selector(["old"]).save("shop.json")
    with Path("shop.json").open() as reader:
        nlt.Selector(["new"]).save("shop.json")
        assert json.load(reader)["task"]["tools"] == [{"name": "old"}]
