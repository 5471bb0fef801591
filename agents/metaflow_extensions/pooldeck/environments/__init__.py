"""`--environment=anaconda` and `fast-bakery`, and once signed in also `conda` and `pypi`."""
