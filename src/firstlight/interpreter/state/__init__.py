"""What a call reads and writes, and the guards and effects that follow from it."""
