"""What the compiler did, for people to read."""
