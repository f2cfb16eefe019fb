import dspy
import pytest
from dspy.clients.cache import Cache
from support import world
from support.scripted import STATUS, TOOLS, grid_for
from support.server import ChatServer

import nlt_dspy as nlt
from nlt_dspy import lab


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    cache = Cache(enable_disk_cache=True, enable_memory_cache=False, disk_cache_dir=str(tmp_path / "cache"))
    monkeypatch.setattr(dspy, "cache", cache)
    yield cache
    cache.disk_cache.close()


def test_dspys_evaluate_pays_once_for_a_repeat():
    rows = [dspy.Example(**row).with_inputs("message") for row in world.rows(6)]
    evaluate = dspy.Evaluate(devset=rows, metric=lab.metric, num_threads=2)
    with ChatServer(world.served) as server, dspy.context(nlt_cache=True):
        selector = world.selector(server.lm(cache=True))
        first, second = (evaluate(selector).results for _ in range(2))
    assert len(server.requests) == 6
    assert [selection.scores for _, selection, _ in first] == [selection.scores for _, selection, _ in second]


def test_another_server_or_rollout_gets_no_cached_reply():
    with ChatServer([grid_for(STATUS)]) as first, ChatServer([grid_for()]) as second, dspy.context(nlt_cache=True):
        models = first.lm(cache=True), second.lm(cache=True), first.lm(cache=True, rollout_id=1), first.lm(cache=True)
        assert [nlt.Selector(TOOLS, lm=lm)("Hi").tools for lm in models] == [[STATUS], [], [STATUS], [STATUS]]
    assert (len(first.requests), len(second.requests)) == (2, 1)


def test_an_unreadable_reply_is_not_kept():
    with ChatServer(["Hm", "Hm", "Hm", grid_for(STATUS)]) as server, dspy.context(nlt_cache=True):
        selector = nlt.Selector(TOOLS, lm=server.lm(cache=True))
        with pytest.raises(nlt.ReplyError):
            selector("Hi")
        assert selector("Hi").tools == selector("Hi").tools == [STATUS]
    assert len(server.requests) == 4


@pytest.mark.parametrize(("asked", "allowed"), [(False, True), (True, False)])
def test_nothing_is_stored_unless_both_the_caller_and_the_lm_allow_it(asked, allowed, own_cache):
    with ChatServer([grid_for(STATUS)]) as server, dspy.context(nlt_cache=asked):
        nlt.Selector(TOOLS, lm=server.lm(cache=allowed))("Hi")
    assert len(own_cache.disk_cache) == 0
