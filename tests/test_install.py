"""What a user gets from the wheel, away from the checkout."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from support.command import ROOT

MODEL = "nlt_dspy/encoder/model"

pytestmark = pytest.mark.slow


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_the_wheel_starts_a_sample_and_compiles_it(tmp_path):
    wheel = next(WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"]))
    zipfile.ZipFile(wheel).extractall("site")
    assert Path("site/nlt_dspy/py.typed").exists()
    assert files_in(Path("site", MODEL)) == files_in(ROOT / MODEL) >= {"reader.onnx", "licences/sgd.txt"}
    code = """import sys; sys.path.insert(0, "site")
from contextlib import suppress
from nlt_dspy.cli import main
assert "site/nlt_dspy" in main.__file__.replace("\\\\", "/")
for command in ("init desk --sample music-club", "compile desk --no-track"):
    with suppress(SystemExit):
        main.main(command.split())"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "Saved desk.json" in ran.stdout, ran.stderr
    assert len(list(Path("runs").glob("*/report.html"))) == 1
