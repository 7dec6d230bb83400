"""Training denoisers and classifiers, on one loop."""
