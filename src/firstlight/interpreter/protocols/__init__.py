"""Python's data model, spelled out so that each read and write is seen."""
