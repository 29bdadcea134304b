"""The process that takes one job or sweep from its submission to its end.

`main` is its entry point, and `core` passes each event to the life cycle. `preparation`, `dispatcher` and `attempts`
do the work of the phases. docs/architecture.md describes the threads.
"""
