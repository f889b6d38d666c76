"""Plain results in, a page out."""
