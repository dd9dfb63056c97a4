"""Graph-to-graph passes. None recurses, so the depth of a graph is no limit."""
