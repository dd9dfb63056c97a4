"""The backward of a replayed call."""
