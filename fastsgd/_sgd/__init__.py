"""Textbook SGD: the one loop, its update rules, and how threads and blocks are merged."""
