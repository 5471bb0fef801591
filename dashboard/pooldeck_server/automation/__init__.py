"""Work that the server starts by itself: sweeps and schedules."""
