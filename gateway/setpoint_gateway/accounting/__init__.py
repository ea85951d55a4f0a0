"""Usage that outlasts a gateway, and quotas that gateways share. Start at `bookkeeper`."""
