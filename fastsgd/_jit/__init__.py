"""What all compiled code is made of: the cache, vector instructions, rows, losses, threads."""
