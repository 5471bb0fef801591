"""Media by step: histograms, text, tables, clips and curves. Images are files, and are shown beside them."""
