"""Scripts that time other runtimes for `bench`, each in a process of its own."""

import sys
from pathlib import Path

# By its path, so that it starts without opfuse, wherever that was imported from.
COMMAND = [sys.executable, str(Path(__file__).with_name("time_onnxruntime.py"))]
