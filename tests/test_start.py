"""The command's first moments."""

import os
import subprocess
import sys

INTERRUPTED_IMPORT = """
import runpy, signal, sys

def interrupt(event, arguments):
    if event == "import" and arguments[0] == "typer":
        signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
sys.addaudithook(interrupt)
runpy.run_module("ridgeline", run_name="__main__")
"""


def test_ctrl_c_during_the_imports_leaves_no_traceback():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", INTERRUPTED_IMPORT], env=environment, capture_output=True)
    assert (result.returncode, result.stderr) == (130, b"")
