"""One file for each known fault: how to spot it, repair it and show it. Start at rule.py."""
