"""Graph-to-graph passes. Each is one iterative sweep."""
