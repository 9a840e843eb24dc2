"""The HTTP service of `mmfruit serve`, and its page."""
