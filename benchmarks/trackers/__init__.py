"""Pooldeck and its peers, behind one interface."""
