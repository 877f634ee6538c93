"""Runs a server, and ends all its processes when it exits, on SIGTERM, or when its run dies.

python rollwise_guardian.py PARENT_PID PRIVATE_FOLDER COMMAND...
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

GRACE_SECONDS = 3


def main(parent: int, folder: str, command: list[str]) -> int:
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    server = subprocess.Popen(command, start_new_session=True)
    # Ray ends an actor's children with SIGKILL. This one outlives us, and sees its input close.
    last_resort = ["sh", "-c", f"read line; kill -s KILL -- -{server.pid} 2>/dev/null"]
    watchdog = subprocess.Popen(last_resort, stdin=subprocess.PIPE)
    while server.poll() is None and os.getppid() == parent and not stopping.is_set():
        time.sleep(0.1)
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(GRACE_SECONDS)
    watchdog.communicate()
    if os.getppid() != parent:
        shutil.rmtree(folder, ignore_errors=True)
    status = server.wait()
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2], sys.argv[3:]))
