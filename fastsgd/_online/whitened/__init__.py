"""Averaged SGD on whitened columns, for long dense rows."""
