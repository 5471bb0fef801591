"""The panels beside the table of runs, and saved views of both."""
