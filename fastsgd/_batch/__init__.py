"""The methods that may read all rows many times, and the choice among them."""
