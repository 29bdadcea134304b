"""Decides which waiting run starts next, and reserves its GPUs."""
