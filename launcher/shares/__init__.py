"""What an attempt uses of its cards, and whether it keeps to its share. Nothing here reads, writes or waits."""
