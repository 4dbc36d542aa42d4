"""The errors and warnings that fastsgd defines."""


class DivergenceError(ValueError):
    """Raised when descent blows up, which means the learning rate is too high for the data."""


class PenaltyWarning(UserWarning):
    """Given when, in the units of the data, the default penalty holds the model far back."""
