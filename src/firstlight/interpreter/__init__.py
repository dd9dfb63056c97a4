"""Interprets CPython bytecode on real objects, and records what a call reads and writes.

An object is *old* if it existed before the call. The *ledger* notes each read of an old object as a
*guard*, which a later call must pass, and each write as an *effect*, which it repeats. A step that
cannot be recorded is *refused*. A *region* is the code between two graph breaks.
"""
