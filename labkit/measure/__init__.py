"""Numbers first, then speed."""
