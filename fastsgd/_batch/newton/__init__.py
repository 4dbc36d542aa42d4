"""One Newton loop, and the ways to find its step."""
