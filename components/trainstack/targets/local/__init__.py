"""This machine. There is no daemon: each job has a supervisor process, and they agree through files and locks."""
