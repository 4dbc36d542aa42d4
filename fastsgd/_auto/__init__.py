"""What ``alpha="auto"`` and ``epsilon="auto"`` choose for a whole fit.

Every choice is a function of weighted sums over the rows. So it does not depend on their order
or their container, and a whole weight counts as that many rows.
"""
