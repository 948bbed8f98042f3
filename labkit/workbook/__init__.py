"""What a notebook calls: Chapter, the plots, the small models and the warps."""
