"""Calls the launcher on another machine, through the system's `ssh`. Nothing here needs Linux on the calling side."""
