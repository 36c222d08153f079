"""Array types, and array routines that NumPy lacks."""
