"""Signing in without a password: through an OpenID provider, and from a terminal through the browser."""
