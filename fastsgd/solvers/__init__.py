"""The ways to descend. Private."""
