"""What `make generate` writes."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def generate(root, *options):
    command = [sys.executable, "-m", "tools.generate", *options]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


def test_generated_files_are_fresh():
    done = generate(ROOT, "--check")
    assert done.returncode == 0, done.stderr
