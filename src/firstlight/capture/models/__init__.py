"""What each function of torch means to the interpreter."""
