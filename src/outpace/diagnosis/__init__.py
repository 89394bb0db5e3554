"""Say why training is slow or will not learn, and what to do: `outpace doctor`."""
