"""The host function: generated Python that allocates buffers and runs steps, on any device."""
