"""Reads YAML files, and checks the shapes of their values."""

from launcher.document.parser import DocumentError, Node, parse, read, read_text

__all__ = ["DocumentError", "Node", "parse", "read", "read_text"]
