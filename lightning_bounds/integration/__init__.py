"""The interface to Lightning: its two import names, its private API, its monitors and its loggers."""
