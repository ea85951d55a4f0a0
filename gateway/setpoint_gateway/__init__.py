"""The front door of a deployment: routes requests to engines and records how each one ended."""
