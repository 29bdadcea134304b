"""Installs a job's `pip` lines. It runs inside a build, under the image's Python, which may be as old as 3.7."""

START_AFRESH = "The earlier packages are not those that a fresh install would have"
"""How the line starts with which a build on top of an earlier one gives up."""
