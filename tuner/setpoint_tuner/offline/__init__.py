"""Tools that need no control loop: plans, profiles, load tests, traces and reports."""
