"""Converts users' values to media: histograms, text, tables, images, audio, video and curves."""
