import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.cpu
def test_public_calls_run_on_strict_device():
    paths = [str(Path(__file__).with_name(name)) for name in ("calls.py", "synchronization.py")]
    command = [sys.executable, "-m", "pytest"]
    command += ["--device", "strict", "--tb=short", "-p", "no:cacheprovider", *paths]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTEST_ADDOPTS": ""}
    )
    assert result.returncode == 0, result.stdout + result.stderr
