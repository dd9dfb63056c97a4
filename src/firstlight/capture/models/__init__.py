"""Models of torch's functions. A model makes one call, and records its guards and effects."""
