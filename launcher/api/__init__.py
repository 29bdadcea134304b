"""What the commands do, without the printing. `launcher` exports the public part."""
