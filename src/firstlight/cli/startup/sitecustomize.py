"""Runs at the start of each Python under ``firstlight run``, which may be of any version."""

import os
import sys

if os.environ.get("_FIRSTLIGHT_PYTHON") == str((sys.prefix, sys.hexversion)):
    __import__("firstlight_imports").route_child()

# Give way to the user's own. If there is none, Python ignores the ImportError as usual.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
del sys.modules[__name__]
__import__("sitecustomize")
