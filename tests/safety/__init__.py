"""What a week-long run relies on: threads, prefetching, limits and ranks."""
