"""The errors that fastsgd defines."""


class DivergenceError(ValueError):
    """Raised when descent blows up, which means the learning rate is too high for the data."""
