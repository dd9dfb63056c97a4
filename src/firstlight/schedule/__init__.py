"""From a functional graph to a list of steps: lowering, fusion and the memory plan."""
