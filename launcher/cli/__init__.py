"""The `launch` command. Only this package prints."""
