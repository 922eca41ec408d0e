"""The journal of finished jobs, and the fingerprint that identifies its search."""
