"""``firstlight run`` puts this folder on the PYTHONPATH of the processes that a script starts."""
