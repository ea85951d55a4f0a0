"""The load generator, and the method that measures capacity with it. `bench` and probes share both."""

FEWEST_MINUTES, USUAL_MINUTES, MOST_MINUTES = 0.1, 5, 1440  # to spend on one capacity
