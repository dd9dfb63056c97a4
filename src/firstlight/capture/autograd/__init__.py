"""Records the backward of a call from its autograd graph."""
