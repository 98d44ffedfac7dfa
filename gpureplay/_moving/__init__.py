"""Moves whole episodes into a ring: a source gives `Block`s, and an `Appender` shares them among the envs."""
