"""The `actors` plan: each worker runs a whole collector, and ships pieces of rollout."""
