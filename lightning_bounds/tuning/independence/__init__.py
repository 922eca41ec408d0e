"""Isolation of jobs from one another, and the checks that it holds."""
