"""Online Newton steps, for few columns."""
