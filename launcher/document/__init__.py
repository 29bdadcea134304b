"""Reads YAML files, and checks the shapes of their values."""

from launcher.document.parser import DocumentError, Node, decode, from_value, parse, read, read_text

__all__ = ["DocumentError", "Node", "decode", "from_value", "parse", "read", "read_text"]
