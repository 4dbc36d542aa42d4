"""The ways to descend."""
