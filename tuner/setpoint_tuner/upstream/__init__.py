"""What happens to requests before they reach an engine, where the router is someone else's. Pure."""
