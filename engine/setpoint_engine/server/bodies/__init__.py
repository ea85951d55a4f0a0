"""What clients send: each API's body, and its limits."""
