"""The calls that both buffer classes share."""
