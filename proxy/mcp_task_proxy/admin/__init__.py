"""What an operator may see and do, through the store alone. The commands and the dashboard are both built on this."""
