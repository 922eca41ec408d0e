"""Comparable descriptions of the user's objects and code, and detection of changes to them."""
