"""Reads TensorBoard's event files, for a running script and for an import. It needs only the standard library."""
