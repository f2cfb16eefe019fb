"""Retakes the pictures of the README and the tutorial: `python -m scripts.pictures`. It needs Chromium."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
from playwright.sync_api import Page, sync_playwright

from scripts.examples import ROOT, own_folder, run, started

DOCS = ROOT / "docs"
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
_PATIENCE = 600  # Seconds, since MLflow is slow to start on a busy machine.


def follow(page: Path, until: str) -> None:
    """Run a page's commands, up to the first that begins so."""
    next(step for step in run(page) if step.command.startswith(until))


def take(page: Page, name: str, height: int) -> None:
    page.screenshot(path=DOCS / name, clip={"x": 0, "y": 0, "width": page.viewport_size["width"], "height": height})


def tutorial(page: Page) -> None:
    follow(DOCS / "tutorial.md", until="nlt report")
    page.set_viewport_size({"width": 900, "height": 1400})
    page.goto(Path("runs/before/report.html").resolve().as_uri())
    take(page, "report.png", page.get_by_role("heading", name="Result", exact=True).bounding_box()["y"] - 10)
    with started("serve", "desk.json", "--port", "0") as address:
        page.goto(address)
        page.fill("#message", "I forgot my password, and the printer is out of toner")
        page.keyboard.press("Enter")
        page.wait_for_selector("tr.selected")
        take(page, "service.png", page.get_by_role("heading", name="Routes").bounding_box()["y"] - 10)
    with started("review", "desk") as address:
        page.set_viewport_size({"width": 900, "height": 570})
        page.goto(address)
        page.wait_for_selector("#tools li")
        take(page, "review.png", 570)


@contextmanager
def mlflow_ui() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "ui", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", os.environ["MLFLOW_TRACKING_URI"]]
    settings = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, env=settings, stdout=subprocess.DEVNULL, start_new_session=True) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                    break
                time.sleep(1)
            yield f"http://127.0.0.1:{port}"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def readme(page: Page) -> None:
    follow(ROOT / "README.md", until="nlt compile")
    import mlflow

    [logged] = mlflow.search_runs(experiment_names=["Shop Support"], output_format="list")
    with mlflow_ui() as address:
        page.set_viewport_size({"width": 1300, "height": 2000})
        page.goto(f"{address}/#/experiments/{logged.info.experiment_id}/runs/{logged.info.run_id}")
        page.get_by_text("Show more").first.click()
        (search := page.get_by_placeholder("Search metrics")).fill("Cancel order")
        page.get_by_text("precision/Discounts").wait_for(state="detached")
        first = page.get_by_text("Description", exact=True).bounding_box()
        last, field = page.get_by_text("threshold/Cancel order").bounding_box(), search.bounding_box()
        left, top, right = first["x"] - 12, first["y"] - 12, field["x"] + field["width"] + 56
        area = {"x": left, "y": top, "width": right - left, "height": last["y"] + 32 - top}
        page.screenshot(path=DOCS / "mlflow.png", clip=area)


if __name__ == "__main__":
    wanted = [{"tutorial": tutorial, "readme": readme}[name] for name in sys.argv[1:] or ("readme", "tutorial")]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_QUIET)
        for pictures in wanted:
            with own_folder(), browser.new_page() as tab:
                tab.set_default_timeout(_PATIENCE * 1000)
                tab.route(lambda url: url.startswith("http") and "//127.0.0.1:" not in url, lambda route: route.abort())
                pictures(tab)
