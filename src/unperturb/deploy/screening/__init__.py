"""`unperturb screen`: which images were attacked."""
