"""Finds the metrics of code that does not know trainstack, in its workers' log and in the files that it writes."""
