"""Models say what each of CPython's C functions reads and writes."""
