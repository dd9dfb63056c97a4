"""Symbolic sizes. The real call is recorded as ever, and its graph then gets symbolic types.

C++ puts concrete sizes into the ops that it dispatches. So each call into torch is made a second
time on *shadows*, tensors with symbolic sizes and no memory, and the two runs are compared.
"""
