"""What is minimised: the loss on the data, and the penalty."""
