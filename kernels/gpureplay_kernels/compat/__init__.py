"""One module for each library whose private names we use. Each name only saves time, and has a public fallback."""
