"""What a person sees: progress bars, notebook cells and byte counts as text."""
