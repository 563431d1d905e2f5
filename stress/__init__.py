"""A bounded run of random and hostile use. `python -m stress --help` lists its parts."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
