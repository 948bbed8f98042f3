"""What a notebook calls: Chapter, the plots, and the small models."""
