"""What every API dialect shares: connections, keys, limits, errors, metrics and the page."""
