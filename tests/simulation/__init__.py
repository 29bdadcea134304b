"""The real supervisor on an in-memory engine and disk, with a clock that the test moves."""
