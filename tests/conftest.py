import os
import re
from functools import lru_cache

# Before any import: these libraries read their settings once, and would otherwise call outside hosts.
os.environ.update(
    LITELLM_LOCAL_MODEL_COST_MAP="true",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    RAY_USAGE_STATS_ENABLED="0",
    ORT_DISABLE_TELEMETRY="1",
    LANGSMITH_TRACING="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
)
# Tests run in a process for each core, and idle threads that spin would starve the other one.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
# Each test has a store of its own, and MLflow would keep three files open for each, for good.
os.environ.update(MLFLOW_SQLALCHEMYSTORE_POOLCLASS="NullPool")

import pytest
from hypothesis import HealthCheck, settings
from hypothesis.internal.constants_ast import Constants

settings.register_profile(
    "quick", derandomize=True, max_examples=50, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_ignore_collect(collection_path, config):
    """The fast tier would spend seconds importing files whose tests it then leaves out."""
    if config.option.markexpr == "not model and not slow" and collection_path.match("test_*.py"):
        return bool(re.search(r"^pytestmark = .*mark\.(model|slow)", collection_path.read_text("utf-8"), re.M)) or None
    return None


@pytest.fixture(scope="session", autouse=True)
def same_examples_in_any_order():
    """Hypothesis also draws constants from the modules imported so far, which depend on the tests that ran before."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hypothesis.internal.conjecture.providers._get_local_constants", Constants)
        yield


@pytest.fixture(scope="session", autouse=True)
def own_settings_folder(tmp_path_factory):
    """Servers keep their token there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("settings")))
        yield


@pytest.fixture(scope="session", autouse=True)
def each_text_read_once():
    """The tests fit the same rows many times over. The readings are the real encoder's."""
    from nlt_dspy.encoder.reading import Reader

    remembered = lru_cache(maxsize=3000)(Reader.read)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Reader, "read", lambda self, message, context=(): remembered(self, message, tuple(context)))
        yield


@pytest.fixture(autouse=True)
def own_dspy_settings():
    """`nlt serve` turns off DSPy's history and trace for its whole process."""
    from dspy.dsp.utils.settings import main_thread_config

    before = {key: main_thread_config[key] for key in ("disable_history", "trace")}
    yield
    main_thread_config.update(before)


@pytest.fixture(scope="session")
def shop_program(tmp_path_factory):
    """The README's first compile, which takes too long to repeat for each test."""
    from support.command import SHOP, nlt

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("shop"))
        assert nlt("compile", SHOP, "--model", "none", "--no-track", "--out", "shop.json").code == 0
    return folder / "shop.json"


@pytest.fixture
def own_tracing(own_folder, monkeypatch):
    """MLflow keeps its tracer and its active experiment for the whole process."""
    import mlflow

    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", None)
    mlflow.tracing.reset()
    yield
    mlflow.tracing.reset()
    os.environ.pop("MLFLOW_EXPERIMENT_ID", None)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test works in an empty folder, with an MLflow store of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
