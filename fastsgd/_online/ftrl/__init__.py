"""FTRL-Proximal, for many sparse columns."""
