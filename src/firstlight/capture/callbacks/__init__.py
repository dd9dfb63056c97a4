"""Python that torch's C++ calls, which runs outside the interpreter."""
