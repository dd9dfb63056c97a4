"""Records the tensor work of one real call."""
