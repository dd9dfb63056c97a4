# TEMPORARY
from firstlight.interpreter.breaks.libraries import is_installed as is_installed
