"""The tuner's decision: what to try, and whether to keep it. `setpoint_tuner.controller` drives it."""
