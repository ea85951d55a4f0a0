"""From a body to the generations that the step loop runs, and what comes back from it."""
