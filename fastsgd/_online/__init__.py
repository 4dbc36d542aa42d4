"""The automatic methods for rows that are seen once: `partial_fit`."""
