"""Prior generators and assigners."""
