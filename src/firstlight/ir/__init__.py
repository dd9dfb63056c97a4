"""The graph IR, the loop IR below it, and the tools that print, check and run them."""
