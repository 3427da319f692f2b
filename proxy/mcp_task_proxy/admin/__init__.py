"""What an operator may see and do, through the store alone. `calls` and the dashboard are two faces of it."""
