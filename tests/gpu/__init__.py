"""What only a GPU does, be it simulated or real: graphs, streams, waits and launches."""
