import os
import subprocess
import sys
import textwrap


def run_python(program, *, check=True, **environment):
    """Run a program in a new process. A variable set to None is removed."""
    environment = {k: str(v) for k, v in (os.environ | environment).items() if v is not None}
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert not check or done.returncode == 0, done.stderr
    return done
