"""The `opfuse` command."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores this signal, and a program that it starts would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(Path(__file__).parent / "bin" / "opfuse", ["opfuse", *sys.argv[1:]])


if __name__ == "__main__":
    main()
