"""Taking up a changed program file or registry alias, while the old program goes on answering."""

import gc
import threading
import time
from collections.abc import Callable, Hashable
from pathlib import Path

from nlt_dspy.errors import NltError, without_passwords
from nlt_dspy.extras import require
from nlt_dspy.program.opening import check_store, task_file
from nlt_dspy.serve.service import Served, Service

_FILE_SECONDS = 0.5  # Between two looks.
_REGISTRY_SECONDS = 5.0
_RETRY_SECONDS = 60.0  # After a failure to load, whose cause may be elsewhere, and pass.
_REGISTRY = "models:/"


class Watcher:
    """Make it before the first load, so that no change is missed."""

    def __init__(self, source: str, load: Callable[[], Served], tell: Callable[[str], None]) -> None:
        self._source, self._load, self._tell = source, load, tell
        self._is_registry = source.startswith(_REGISTRY)
        self._tried = self._seen = self._version()
        self._failed, self._retry_at = "", 0.0

    def start(self, service: Service) -> None:
        def watch() -> None:
            while True:
                time.sleep(_REGISTRY_SECONDS if self._is_registry else _FILE_SECONDS)
                self.check(service)

        threading.Thread(target=watch, name="reload", daemon=True).start()

    def check(self, service: Service) -> None:
        before, self._seen = self._seen, self._version()
        if self._seen != before and not self._is_registry:
            return  # The file may be only half copied, so it must first stay the same for a while.
        if self._seen != self._tried or (self._failed and time.monotonic() >= self._retry_at):
            failure = self._reload(service)
            if failure and failure != self._failed:
                self._tell(f"Warning: the old program is kept, since the new one cannot be loaded. {failure}")
            self._tried, self._failed, self._retry_at = self._seen, failure, time.monotonic() + _RETRY_SECONDS
            service.metrics.reload_failed.set(bool(failure))
            gc.collect()  # A program has cycles, and an idle process would keep many old ones before it collects them.

    def _reload(self, service: Service) -> str:
        """Why it failed, if it did."""
        try:
            served = self._load()
            if self._version() == self._seen and served.sha256 != service.served.sha256:
                service.take_up(served)
                self._tell(f"Now serving the new {self._source} ({served.sha256[:12]}).")
        except (Exception, SystemExit) as error:  # Whatever is wrong with it, the old one is still good.
            return without_passwords(str(error) if isinstance(error, NltError) else f"{type(error).__name__}: {error}")
        return ""

    def _version(self) -> Hashable:
        """Changes when the program does. None if it cannot be found: loading it then says why."""
        try:
            return _aliased(self._source) if self._is_registry else _stamp(Path(self._source))
        except Exception:
            return None


def _stamp(path: Path) -> Hashable:
    found = task_file(path).stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _aliased(uri: str) -> Hashable:
    name, has_alias, alias = uri.removeprefix(_REGISTRY).rpartition("@")
    if not has_alias:
        return uri
    require("lab")
    import mlflow

    check_store()
    return mlflow.MlflowClient().get_model_version_by_alias(name, alias).version
