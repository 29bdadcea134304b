"""The process that takes one job or sweep on this host from its submission to its end.

Begin reading at `job`. Coroutines own all state, and whatever can block runs in a thread.
"""
