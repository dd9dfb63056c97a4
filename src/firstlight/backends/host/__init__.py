"""The Python function that allocates a program's buffers and runs its steps."""
