"""The race against other libraries: time to the same excess of the same objective."""
