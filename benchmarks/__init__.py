"""Benchmarks. Run them from the root of the checkout.

asv run HEAD~2..HEAD           all, on the last two commits; then asv publish, and asv preview
asv run --python=same --quick  a check that all run, on few cases; it saves nothing
python -m benchmarks.report    the figures that have a target, as a table
python -m benchmarks.race      time to the same excess against other libraries
"""
