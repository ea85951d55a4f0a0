"""The load generator, and the method that measures capacity with it. `bench` and probes share both."""
