"""Models and data sets: their numbered versions, their aliases, and which runs made and used them."""
