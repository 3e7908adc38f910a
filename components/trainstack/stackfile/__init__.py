"""The stack file: reading it, and checking all of it before anything is declared."""
