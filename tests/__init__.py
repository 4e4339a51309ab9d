"""End-to-end tests: real servers, driven by real clients."""
