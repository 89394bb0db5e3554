"""`train` and `resume`: the session and its loop."""
