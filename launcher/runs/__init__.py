"""What is known about a run: its record, its life cycle, its log and its folder."""
