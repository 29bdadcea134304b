"""From what a run prints and writes to its series, the step that counts, and the tables and curves of many runs."""
