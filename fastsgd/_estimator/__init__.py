"""The only layer that sees an estimator: settings, the model, fits, pickles and export."""
