"""What each C function of Python means to the interpreter."""
