"""Symbolic sizes. The real call is recorded as usual, and its graph then gets symbolic types.

C++ dispatches ops with concrete sizes. So each torch call is retraced on symbolic tensors, which
have symbolic sizes and no memory, and the ops of the two runs are matched.
"""
