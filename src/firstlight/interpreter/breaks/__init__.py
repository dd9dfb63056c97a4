"""Graph breaks: ending a region at an instruction, and resuming after it."""
