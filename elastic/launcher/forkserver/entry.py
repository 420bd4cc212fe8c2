"""The warm process from which workers and stores are forked.

It runs as a script, so that a worker which leaves through its end shuts down as Python does:
threads are joined, `atexit` runs, and an uncaught exception sets the exit code.
"""

import sys

if __name__ == "__main__":
    if not sys.flags.safe_path:
        del sys.path[0]
    # The script takes over `__main__`, so nothing of ours may live in it.
    __import__("elastic.launcher.forkserver.server", fromlist=["main"]).main()
