"""What a row is: its nesting, its leaves and their roles, and how a step that is written must match them."""
