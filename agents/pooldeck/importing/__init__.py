"""Brings another tracker's history to Pooldeck. It runs on the user's machine, and each part is safe to repeat."""
