"""The text, JSON and HTML output of `data check` and `test`."""
