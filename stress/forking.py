"""Work in a forked child."""

import faulthandler
import os
import signal
import traceback
import warnings


def start(work):
    """Gives a function that waits for the child, and raises if it failed or hung."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside other threads.
        reader, writer = os.pipe()
        child = os.fork()
    if child == 0:
        try:
            faulthandler.enable(writer)
            faulthandler.register(signal.SIGALRM, writer, chain=True)
            signal.alarm(40)
            work()
            os._exit(0)
        except BaseException:
            os.write(writer, traceback.format_exc(-5)[-3000:].encode())
        finally:
            os._exit(1)
    os.close(writer)

    def wait():
        with open(reader, encoding="utf-8", errors="replace") as pipe:
            story = pipe.read()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == 0, f"a child ended with {status}:\n{story[:3000]}"

    return wait
