"""labkit check: any model in, and a verdict and a verified repair out. Start at stages.py."""
