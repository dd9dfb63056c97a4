"""Checks Python code that torch's C++ calls, and that the interpreter therefore cannot run."""
