"""What surrounds a call into C: callbacks, warnings, tracebacks and signals."""
