"""Simulations with known true values that measure how often each bound fails: `python -m benchmarks.validity`.

Each table is the `SETTINGS` list of one module, registered in `tables.py`. To cover another bound, write a function
from a random generator to `{column: whether that bound failed}`, and add it as a `Setting`.
"""
