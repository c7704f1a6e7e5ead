"""Runs one build for ``build.py``, in a process that cleans up however the program ends.

The program holds this process's standard input and writes nothing to it, so the input ends when
the program dies. At that point, or on SIGTERM, the compilers are stopped and their folder is
removed. Only the standard library is imported here, so that it is watching from the start.
"""

import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

BUILT = "cuda_reference built: "  # This starts the line of output that has the library's path.
POLL_SECONDS = 0.05  # The longest that a finished build goes unnoticed.

# load_inline takes its tools from the environment and from globals that it sets at import. In a
# process of its own, it can be told where they are without changing either for the caller.
# On SIGTERM, ninja stops its compilers and fails. The handler makes Python wait for that.
LOAD_INLINE = """
import json, signal, sys
from torch.utils.cpp_extension import load_inline
signal.signal(signal.SIGTERM, lambda *_: None)
load_inline(**json.loads(sys.argv[1]), is_python_module=False, no_implicit_headers=True)
"""


def main(arguments: dict[str, Any], within: str | None) -> None:
    """Build with these arguments of ``load_inline``, and keep the result until told to stop."""
    terminated, terminate = os.pipe()
    signal.signal(signal.SIGTERM, lambda *_: os.write(terminate, b"."))
    reasons_to_stop = [sys.stdin.fileno(), terminated]
    name = arguments["name"]

    with tempfile.TemporaryDirectory(dir=within, prefix=f"{name}-") as folder:
        arguments = arguments | {"build_directory": folder}
        build = subprocess.Popen(
            [sys.executable, "-P", "-c", LOAD_INLINE, json.dumps(arguments)],
            env=os.environ | {"TMPDIR": folder},  # For the compilers' own temporary files.
            stdin=subprocess.DEVNULL,
            process_group=0,
        )
        while build.poll() is None:
            if select.select(reasons_to_stop, [], [], POLL_SECONDS)[0]:
                _stop(build)
                return
        if build.returncode == 0:
            library = Path(folder, f"{name}.so")
            library.chmod(library.stat().st_mode & 0o755)  # Whatever the umask, only we may write.
            print(f"\n{BUILT}{json.dumps(str(library))}", flush=True)
            select.select(reasons_to_stop, [], [])


def _stop(build: subprocess.Popen[bytes]) -> None:
    """Signal until it ends, since a signal that falls between two of its commands stops neither."""
    while build.poll() is None:
        os.killpg(build.pid, signal.SIGTERM)
        time.sleep(POLL_SECONDS)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
