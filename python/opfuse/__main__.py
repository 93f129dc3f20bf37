"""The `opfuse` command."""

import os
import signal
import sys
from pathlib import Path

from opfuse import peers


def main() -> None:
    # Python ignores this signal, and a program that it starts would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    words = sys.argv[1:]
    if words[:1] == ["bench"]:
        words[1:1] = [f"--peer={word}" for word in peers.COMMAND]
    os.execv(Path(__file__).parent / "bin" / "opfuse", ["opfuse", *words])


if __name__ == "__main__":
    main()
