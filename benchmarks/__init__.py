"""Benchmarks. Run them from the root of the checkout.

asv run --python=same          every benchmark; with --quick, few cases on a twentieth of the rows
python -m benchmarks.report    the figures that have a target, as a table
python -m benchmarks.race      time to the same excess against other libraries
"""
